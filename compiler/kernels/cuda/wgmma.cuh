// Hopper's WGMMA: an asynchronous MMA of 64 rows by a warpgroup (four warps). Each warp has 16 rows of the
// accumulators, and of A if that is in registers, in mma()'s fragments. B is in shared memory, usually K-major.
#pragma once

#include "numbers.cuh"

namespace llmc {

// The swizzles are functions of the address, and the widest repeats after so many bytes.
constexpr int kSwizzleAlignment = 1024;

// The first such boundary in dynamic shared memory, which must have that many bytes to spare.
__device__ __forceinline__ unsigned swizzle_aligned(const void* shared) {
  return (unsigned(__cvta_generic_to_shared(shared)) + kSwizzleAlignment - 1) & ~(kSwizzleAlignment - 1u);
}

// A matrix descriptor: where an operand lies in shared memory.
struct Descriptor {
  unsigned low, high;

  // Rows of Swizzle bytes, in groups of 8 that lie `stride` bytes apart. A row's 16-byte pieces are permuted: address
  // bits from 4 up are XORed with those from 7 up.
  template <int Swizzle>
  static __device__ __forceinline__ Descriptor of(unsigned address, unsigned stride) {
    static_assert(Swizzle == 128 || Swizzle == 64 || Swizzle == 32);
    return {address >> 4 & 0x3fff, stride >> 4 | (Swizzle == 128 ? 1u : Swizzle == 64 ? 2u : 3u) << 30};
  }
  __device__ __forceinline__ Descriptor operator+(int bytes) const { return {low + (bytes >> 4), high}; }
  __device__ __forceinline__ int stride() const { return (high & 0x3fff) << 4; }
  __device__ __forceinline__ uint64_t bits() const { return bits_as<uint64_t>(*this); }
};

// wgmma_fence() comes between writing registers and the WGMMAs that use them. wgmma_commit() closes a group of WGMMAs,
// and wgmma_wait<N>() returns when at most the last N groups are pending.
__device__ __forceinline__ void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ __forceinline__ void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int Pending>
__device__ __forceinline__ void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
}

// Keeps the compiler from moving registers' uses across the calls above, as CUTLASS's warpgroup_fence_operand does.
__device__ __forceinline__ void fence_operands(float& value) { asm volatile("" : "+f"(value)::"memory"); }
__device__ __forceinline__ void fence_operands(int& value) { asm volatile("" : "+r"(value)::"memory"); }
__device__ __forceinline__ void fence_operands(Pair& value) {
  asm volatile("" : "+r"(reinterpret_cast<unsigned&>(value))::"memory");
}
template <class Element, int N>
__device__ __forceinline__ void fence_operands(Element (&values)[N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) fence_operands(values[i]);
}

#if LLMC_DTYPE == 2
#define LLMC_TYPES ".f32.bf16.bf16 "
#else
#define LLMC_TYPES ".f32.f16.f16 "
#endif
// The accumulators for N columns, as operands and by number.
#define LLMC_ACC8(n) "+f"(c[n][0]), "+f"(c[n][1]), "+f"(c[n][2]), "+f"(c[n][3])
#define LLMC_ACC32(n) LLMC_ACC8(n), LLMC_ACC8(n + 1), LLMC_ACC8(n + 2), LLMC_ACC8(n + 3)
#define LLMC_ACC64(n) LLMC_ACC32(n), LLMC_ACC32(n + 4)
#define LLMC_ACC96(n) LLMC_ACC64(n), LLMC_ACC32(n + 8)
#define LLMC_ACC128(n) LLMC_ACC64(n), LLMC_ACC64(n + 8)
#define LLMC_LIST32 "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15"
#define LLMC_LIST64 LLMC_LIST32 ",%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define LLMC_LIST96 LLMC_LIST64 ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47"
#define LLMC_LIST128 LLMC_LIST96 ",%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
// `factors` and `flag` number the operands that follow the accumulators. `options` turn off negation and transposition.
#define LLMC_WGMMA_ASM(n, factors, flag, options, ...)                                                                 \
  asm volatile("{ .reg .pred add; setp.ne.b32 add, " flag ", 0; wgmma.mma_async.sync.aligned.m64n" #n "k16" LLMC_TYPES \
               "{" LLMC_LIST##n "}, " factors ", add, " options "; }"                                                  \
               : LLMC_ACC##n(0)                                                                                        \
               : __VA_ARGS__, "l"(b.bits()), "r"(int(accumulate)))

// c[64, N] = a[64, 16] * b[N, 16]^T, plus c if `accumulate`. N is a multiple of 32.
template <int N>
__device__ __forceinline__ void wgmma(float (*c)[4], const Pair (&a)[4], Descriptor b, bool accumulate = true) {
#define LLMC_A LLMC_R(a[0]), LLMC_R(a[1]), LLMC_R(a[2]), LLMC_R(a[3])
  constexpr int kFirst = std::min(N, 128);
  if constexpr (kFirst == 128) LLMC_WGMMA_ASM(128, "{%64,%65,%66,%67}, %68", "%69", "1, 1, 0", LLMC_A);
  if constexpr (kFirst == 96) LLMC_WGMMA_ASM(96, "{%48,%49,%50,%51}, %52", "%53", "1, 1, 0", LLMC_A);
  if constexpr (kFirst == 64) LLMC_WGMMA_ASM(64, "{%32,%33,%34,%35}, %36", "%37", "1, 1, 0", LLMC_A);
  if constexpr (kFirst == 32) LLMC_WGMMA_ASM(32, "{%16,%17,%18,%19}, %20", "%21", "1, 1, 0", LLMC_A);
  if constexpr (N > kFirst) wgmma<N - kFirst>(c + kFirst / 8, a, b + kFirst / 8 * b.stride(), accumulate);
}

// c[64, N] += a[64, 16] * b[16, N], where b has the 64-byte swizzle and each 32 of its columns lie `Leading` bytes on.
template <int N, int Leading>
__device__ __forceinline__ void wgmma_transposed(float (*c)[4], const Pair (&a)[4], Descriptor rows) {
  constexpr int kFirst = N >= 128 ? 128 : N >= 64 ? 64 : 32;
  constexpr bool accumulate = true;
  const Descriptor b{rows.low | Leading >> 4 << 16, rows.high};
  if constexpr (kFirst == 128) LLMC_WGMMA_ASM(128, "{%64,%65,%66,%67}, %68", "%69", "1, 1, 1", LLMC_A);
  if constexpr (kFirst == 64) LLMC_WGMMA_ASM(64, "{%32,%33,%34,%35}, %36", "%37", "1, 1, 1", LLMC_A);
  if constexpr (kFirst == 32) LLMC_WGMMA_ASM(32, "{%16,%17,%18,%19}, %20", "%21", "1, 1, 1", LLMC_A);
  if constexpr (N > kFirst) wgmma_transposed<N - kFirst, Leading>(c + kFirst / 8, a, rows + kFirst / 32 * Leading);
}

// As wgmma() above, with A in shared memory too.
template <int N>
__device__ __forceinline__ void wgmma(float (*c)[4], Descriptor a, Descriptor b, bool accumulate = true) {
  static_assert(N == 32 || N == 64 || N == 128);
  if constexpr (N == 128) LLMC_WGMMA_ASM(128, "%64, %65", "%66", "1, 1, 0, 0", "l"(a.bits()));
  if constexpr (N == 64) LLMC_WGMMA_ASM(64, "%32, %33", "%34", "1, 1, 0, 0", "l"(a.bits()));
  if constexpr (N == 32) LLMC_WGMMA_ASM(32, "%16, %17", "%18", "1, 1, 0, 0", "l"(a.bits()));
}

}  // namespace llmc
