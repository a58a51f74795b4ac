// The cache's element type, which is Real or E4M3, and conversions between the two. Every E4M3 float is a Real too.
#pragma once

#include <cuda_fp8.h>

#include <type_traits>

#include "numbers.cuh"

namespace llmc::LLMC_STACK {

struct Four {
  Pair pair[2];
};

using Cached = std::conditional_t<kFp8Cache, uint8_t, Real>;
// Neighbouring elements of the cache, as one load gives them.
using CachedEight = std::conditional_t<kFp8Cache, uint2, Eight>;
using CachedFour = std::conditional_t<kFp8Cache, unsigned, std::conditional_t<sizeof(Four) == 8, uint2, uint4>>;

// The lower two of four codes, or the upper two.
template <bool Upper>
__device__ __forceinline__ Pair widened_pair(unsigned codes) {
  // Each code goes into 16 bits, with copies of its sign above it. Shifted, it is a float with too small an exponent.
  [[maybe_unused]] unsigned spread;
  asm("prmt.b32 %0, %1, 0, %2;" : "=r"(spread) : "r"(codes), "n"(Upper ? 0xb3a2 : 0x9180));
#if LLMC_DTYPE == 2
  return __hmul2(bits_as<Pair>(spread << 4 & 0x87f087f0), pair_of(0x1p120f, 0x1p120f));
#else
#if LLMC_SM >= 89
  const half2 halves = __nv_cvt_fp8x2_to_halfraw2(Upper ? codes >> 16 : codes & 0xffff, __NV_E4M3);
#else
  const half2 halves = __hmul2(bits_as<half2>(spread << 7 & 0xbf80bf80), __floats2half2_rn(256, 256));
#endif
  return {halves.x, halves.y};
#endif
}

__device__ __forceinline__ Four widened_four(CachedFour x) {
#if LLMC_FP8
  return {widened_pair<false>(x), widened_pair<true>(x)};
#else
  return bits_as<Four>(x);
#endif
}

__device__ __forceinline__ Eight widened_eight(const CachedEight& x) {
#if LLMC_FP8
  return {widened_pair<false>(x.x), widened_pair<true>(x.x), widened_pair<false>(x.y), widened_pair<true>(x.y)};
#else
  return x;
#endif
}

__device__ __forceinline__ CachedEight load_cached_eight(const Cached* address) {
#if LLMC_FP8
  return *reinterpret_cast<const uint2*>(address);
#else
  return load<Eight>(address);
#endif
}

__device__ __forceinline__ void store_cached_eight(Cached* address, const CachedEight& x) {
#if LLMC_FP8
  *reinterpret_cast<uint2*>(address) = x;
#else
  store(address, x);
#endif
}

// Rounds to nearest. Masked values are multiplied by 0, so one that is not finite would spoil the page for its next
// owner: those are clamped.
__device__ __forceinline__ CachedEight rounded_for_cache(Floats x) {
  constexpr float kLimit = kFp8Cache ? 448 : kLargest;
#pragma unroll
  for (int i = 0; i < 8; ++i) x.at[i] = fmaxf(-kLimit, fminf(x.at[i], kLimit));
#if LLMC_FP8
  const auto two = [&](int i) -> unsigned {
    return __nv_cvt_float2_to_fp8x2({x.at[i], x.at[i + 1]}, __NV_SATFINITE, __NV_E4M3);
  };
  return {two(0) | two(2) << 16, two(4) | two(6) << 16};
#else
  return narrowed(x);
#endif
}

}  // namespace llmc::LLMC_STACK
