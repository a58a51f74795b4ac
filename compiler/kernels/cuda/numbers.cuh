// The build's element type (Real), vectors of it, and the MMA on it. Every kernel is written once, over these.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "device.cuh"

// Whether this build has Hopper's own kernels. No other architecture has WGMMA, and it takes no float32.
#define LLMC_WGMMA (LLMC_SM == 90 && LLMC_DTYPE != 0)

namespace llmc {

constexpr bool kWgmma = LLMC_WGMMA;

#if LLMC_DTYPE == 0
using Real = float;
using Pair = float2;
constexpr float kLargest = 3e38f;
__device__ __forceinline__ Pair pair_of(float x, float y) { return {x, y}; }
#elif LLMC_DTYPE == 1
using Real = half;
using Pair = half2;
constexpr float kLargest = 65504.f;
__device__ __forceinline__ Pair pair_of(float x, float y) { return __floats2half2_rn(x, y); }
#else
using Real = nv_bfloat16;
using Pair = nv_bfloat162;
constexpr float kLargest = 3e38f;
__device__ __forceinline__ Pair pair_of(float x, float y) { return __floats2bfloat162_rn(x, y); }
#endif

template <class To, class From>
__device__ __forceinline__ To bits_as(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

// Eight neighbouring elements, moved 16 bytes at a time.
struct alignas(16) Eight {
  Pair pair[4];
};

struct alignas(16) Floats {
  float at[8];
};

template <class Value>
__device__ __forceinline__ Value load(const void* address) {
  struct {
    uint4 part[sizeof(Value) / 16];
  } raw;
#pragma unroll
  for (int i = 0; i < sizeof(Value) / 16; ++i) raw.part[i] = static_cast<const uint4*>(address)[i];
  return bits_as<Value>(raw);
}

template <class Value>
__device__ __forceinline__ void store(void* address, const Value& value) {
  struct Raw {
    uint4 part[sizeof(Value) / 16];
  };
  const Raw raw = bits_as<Raw>(value);
#pragma unroll
  for (int i = 0; i < sizeof(Value) / 16; ++i) static_cast<uint4*>(address)[i] = raw.part[i];
}

__device__ __forceinline__ Eight narrowed(const Floats& x) {
  Eight out;
#pragma unroll
  for (int i = 0; i < 4; ++i) out.pair[i] = pair_of(x.at[2 * i], x.at[2 * i + 1]);
  return out;
}

template <class Element>
__device__ __forceinline__ Floats load_floats(const Element* address) {
  if constexpr (sizeof(Element) == 4) {
    return load<Floats>(address);
  } else {
    const Eight x = load<Eight>(address);
    Floats out;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      out.at[2 * i] = float(x.pair[i].x);
      out.at[2 * i + 1] = float(x.pair[i].y);
    }
    return out;
  }
}

// A warp's c[16, 8] += a[16, 16] * b[16, 8]. With g = lane / 4 and t = lane % 4, a lane holds
//   a[0], a[2]  two pairs of row g;  a[1], a[3]  the same pairs of row g + 8
//   b0, b1      the matching two pairs of column g
//   c[0], c[1]  row g, columns 2t and 2t + 1;  c[2], c[3]  the same of row g + 8
// Which four of the 16 inner indices lane t holds is up to the caller, as long as a and b agree.
__device__ __forceinline__ void mma(float (&c)[4], const Pair (&a)[4], Pair b0, Pair b1) {
#define LLMC_C "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
#define LLMC_R(x) "r"(bits_as<unsigned>(x))
#define LLMC_MMA(kind, a0, a1, a2, a3, b0, b1)                                              \
  asm("mma.sync.aligned." kind ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
      : LLMC_C                                                                              \
      : LLMC_R(a0), LLMC_R(a1), LLMC_R(a2), LLMC_R(a3), LLMC_R(b0), LLMC_R(b1))
#if LLMC_DTYPE == 2
  LLMC_MMA("m16n8k16.row.col.f32.bf16.bf16", a[0], a[1], a[2], a[3], b0, b1);
#elif LLMC_DTYPE == 1 && LLMC_SM >= 80
  LLMC_MMA("m16n8k16.row.col.f32.f16.f16", a[0], a[1], a[2], a[3], b0, b1);
#else
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const Pair top = a[2 * half], bottom = a[2 * half + 1], b = half ? b1 : b0;
#if LLMC_DTYPE == 1
    asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5}, {%6}, {%0,%1,%2,%3};"
        : LLMC_C
        : LLMC_R(top), LLMC_R(bottom), LLMC_R(b));
#elif LLMC_SM >= 80
    // 3xTF32: TF32 keeps 11 bits of a float, and three MMAs over high and low parts give about 22. Tensor cores also
    // truncate their sums instead of rounding them, so the accumulator is added outside.
    const auto high = [](float x) { return __uint_as_float((__float_as_uint(x) + 0x1000) & 0xffffe000u); };
    const auto low = [&](float x) { return x - high(x); };
#define LLMC_TF32(f, h) \
  LLMC_MMA("m16n8k8.row.col.f32.tf32.tf32", f(top.x), f(bottom.x), f(top.y), f(bottom.y), h(b.x), h(b.y))
    const float before[4] = {c[0], c[1], c[2], c[3]};
    c[0] = c[1] = c[2] = c[3] = 0;
    LLMC_TF32(low, high);
    LLMC_TF32(high, low);
    LLMC_TF32(high, high);
#pragma unroll
    for (int i = 0; i < 4; ++i) c[i] += before[i];
#else
    // sm_75 has no TF32, so the MMA is emulated with shuffles.
    const int lane = threadIdx.x % 32;
    const auto from = [](Pair x, int at) { return Pair{__shfl_sync(~0u, x.x, at), __shfl_sync(~0u, x.y, at)}; };
#pragma unroll 1
    for (int t = 0; t < 4; ++t) {
      const Pair rows[2] = {from(top, lane / 4 * 4 + t), from(bottom, lane / 4 * 4 + t)};
      const Pair columns[2] = {from(b, lane % 4 * 8 + t), from(b, lane % 4 * 8 + 4 + t)};
#pragma unroll
      for (int i = 0; i < 4; ++i) c[i] += rows[i / 2].x * columns[i % 2].x + rows[i / 2].y * columns[i % 2].y;
    }
#endif
  }
#endif
}

}  // namespace llmc
