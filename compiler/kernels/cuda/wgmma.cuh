// Hopper's WGMMA: an asynchronous MMA by a warpgroup (four warps). Here A is the weights, in registers as for mma(),
// and B is the inputs, in shared memory.
//
// B is K-major with the 128-byte swizzle: a token's 64 inputs are 128 bytes, whose 16-byte pieces are permuted by
// piece ^= token % 8, in a tile aligned to 1024 bytes. WGMMA takes K in its natural order, whereas lane t of a weight
// tile holds columns 16t to 16t + 15. So the inputs must be permuted to match, by wgmma_column().
#pragma once

#include "numbers.cuh"

namespace llmc {

constexpr bool kWgmma = LLMC_SM == 90 && sizeof(Real) == 2;

// Where the pair of inputs that starts at `column` goes.
__device__ __forceinline__ int wgmma_column(int column) {
  return column / 64 * 64 + column % 16 * 4 + column % 64 / 16 * 2;
}

__device__ __forceinline__ void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ __forceinline__ void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
__device__ __forceinline__ void wgmma_wait() { asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory"); }

// Keeps the compiler from moving a register's uses across the calls above, as CUTLASS's warpgroup_fence_operand does.
template <class Value>
__device__ __forceinline__ void fence_operand(Value& value) {
  if constexpr (sizeof(Value) == 4) asm volatile("" : "+r"(reinterpret_cast<unsigned&>(value))::"memory");
}
__device__ __forceinline__ void fence_operand(float& value) { asm volatile("" : "+f"(value)::"memory"); }

#if LLMC_DTYPE == 2
#define LLMC_TYPES ".f32.bf16.bf16 "
#else
#define LLMC_TYPES ".f32.f16.f16 "
#endif
#define LLMC_SUMS(n) "+f"(c[n][0]), "+f"(c[n][1]), "+f"(c[n][2]), "+f"(c[n][3])
#define LLMC_FACTORS LLMC_R(a[0]), LLMC_R(a[1]), LLMC_R(a[2]), LLMC_R(a[3]), "l"(descriptor)

// c[group of 8 tokens] += a * the tokens' 16 inputs from `inputs` on.
template <int Groups, class Factor>
__device__ __forceinline__ void wgmma(float (*c)[4], const Factor (&a)[4], unsigned inputs) {
  // The matrix descriptor: the address, a stride of 1024 bytes between groups of 8 tokens, and the 128-byte swizzle.
  const uint64_t descriptor = (inputs >> 4 & 0x3fff) | uint64_t(1024 >> 4) << 32 | uint64_t(1) << 62;
  if constexpr (Groups == 4) {
    asm volatile("wgmma.mma_async.sync.aligned.m64n32k16" LLMC_TYPES
                 "{%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15}, {%16,%17,%18,%19}, %20, 1, 1, 1, 0;"
                 : LLMC_SUMS(0), LLMC_SUMS(1), LLMC_SUMS(2), LLMC_SUMS(3)
                 : LLMC_FACTORS);
  } else {
    asm volatile("wgmma.mma_async.sync.aligned.m64n64k16" LLMC_TYPES
                 "{%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,"
                 "%27,%28,%29,%30,%31}, {%32,%33,%34,%35}, %36, 1, 1, 1, 0;"
                 : LLMC_SUMS(0), LLMC_SUMS(1), LLMC_SUMS(2), LLMC_SUMS(3), LLMC_SUMS(4), LLMC_SUMS(5), LLMC_SUMS(6),
                   LLMC_SUMS(7)
                 : LLMC_FACTORS);
    if constexpr (Groups > 8) wgmma<Groups - 8>(c + 8, a, inputs + 8 * 1024);
  }
}

// As multiply(), for one pipeline stage of inputs. On return the accumulators are up to date and the stage is free.
template <class Tile, int Groups>
__device__ __forceinline__ void wgmma_multiply(float (&acc)[2][Groups][4], const Tile (&tiles)[2], unsigned inputs) {
  Pair a[2][4][4];
#pragma unroll
  for (int band = 0; band < 2; ++band) {  // the second is unpacked while the first is multiplied
#pragma unroll
    for (int step = 0; step < 4; ++step) tiles[band].unpack(step, a[band][step]);
#pragma unroll
    for (int i = 0; i < 16; ++i) fence_operand(a[band][i / 4][i % 4]);
#pragma unroll
    for (int i = 0; i < 4 * Groups; ++i) fence_operand(acc[band][i / 4][i % 4]);
    wgmma_fence();
#pragma unroll
    for (int step = 0; step < 4; ++step) wgmma<Groups>(acc[band], a[band][step], inputs + 32 * step);
    wgmma_commit();
  }
  wgmma_wait();
#pragma unroll
  for (int i = 0; i < 8 * Groups; ++i) fence_operand(acc[i / 4 / Groups][i / 4 % Groups][i % 4]);
}

}  // namespace llmc
