// The widest vectors of the instruction set, as GCC vector extensions, with intrinsics where those fall short.
// The build turns contraction off, so a product is fused with a sum only where fma() says so.
#pragma once

#include <cstring>
#include <type_traits>

#include "backend.h"

#if defined(__AVX512BW__)
#define LLMC_AVX512
#include <immintrin.h>
#elif defined(__AVX2__)
#define LLMC_AVX2
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define LLMC_ALWAYS static inline __attribute__((always_inline))
#define LLMC_UNROLL _Pragma("GCC unroll 16")

namespace llmc {

#if defined(LLMC_AVX512)
constexpr int kLanes = 16;
#elif defined(LLMC_AVX2)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif
constexpr int kCacheLine = 64;
constexpr float kInfinity = __builtin_inff();

typedef float Floats __attribute__((vector_size(kLanes * 4)));
typedef int32_t Ints __attribute__((vector_size(kLanes * 4)));
typedef uint32_t Words __attribute__((vector_size(kLanes * 4)));
typedef uint16_t Halves __attribute__((vector_size(kLanes * 2)));
using Stored = std::conditional_t<LLMC_DTYPE == 0, float, uint16_t>;

template <class V = Floats>
LLMC_ALWAYS V load(const void* from) {
  V value;
  memcpy(&value, from, sizeof value);
  return value;
}

template <class V>
LLMC_ALWAYS void store(void* to, V value) {
  memcpy(to, &value, sizeof value);
}

// The first min(count, kLanes) values, then zeros. Counts are positive multiples of 8.
LLMC_ALWAYS Floats load_first(const float* from, [[maybe_unused]] int count) {
#ifdef LLMC_AVX512
  if (count < kLanes) return _mm512_maskz_loadu_ps(0xff, from);
#endif
  return load(from);
}

LLMC_ALWAYS void store_first(float* to, Floats value, [[maybe_unused]] int count) {
#ifdef LLMC_AVX512
  if (count < kLanes) return _mm512_mask_storeu_ps(to, 0xff, value);
#endif
  store(to, value);
}

LLMC_ALWAYS Floats splat(float value) { return value - Floats{}; }
LLMC_ALWAYS Ints splat(int32_t value) { return value + Ints{}; }
LLMC_ALWAYS Floats to_floats(Ints value) { return __builtin_convertvector(value, Floats); }

LLMC_ALWAYS Ints lane_numbers() {
  static constexpr int32_t numbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load<Ints>(numbers);
}

// `b` if either is NaN.
template <class V>
LLMC_ALWAYS V larger(V a, V b) {
  if constexpr (std::is_same_v<V, Floats>) {
#if defined(LLMC_AVX512)
    return _mm512_max_ps(a, b);
#elif defined(LLMC_AVX2)
    return _mm256_max_ps(a, b);
#endif
  }
  return a > b ? a : b;
}

template <class V>
LLMC_ALWAYS V smaller(V a, V b) {
  return a < b ? a : b;
}

// a * b + c
LLMC_ALWAYS Floats fma(Floats a, Floats b, Floats c) {
#if defined(LLMC_AVX512)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(LLMC_AVX2)
  return _mm256_fmadd_ps(a, b, c);
#elif defined(__aarch64__)
  return Floats(vfmaq_f32(float32x4_t(c), float32x4_t(a), float32x4_t(b)));
#else
  return a * b + c;
#endif
}

// Lane i takes lane i ^ kStep.
template <int kStep, class V>
LLMC_ALWAYS V swap_lanes(V value) {
#ifdef __clang__
  V swapped;
  LLMC_UNROLL for (int i = 0; i < kLanes; ++i) swapped[i] = value[i ^ kStep];
  return swapped;
#else
  return __builtin_shuffle(value, lane_numbers() ^ kStep);
#endif
}

// Combines the lanes as a fixed tree, and leaves the result in each.
template <int kStep = kLanes / 2, class V, class Combine>
LLMC_ALWAYS V fold_lanes(V value, Combine combine) {
  value = combine(value, swap_lanes<kStep>(value));
  if constexpr (kStep > 1) value = fold_lanes<kStep / 2>(value, combine);
  return value;
}

template <class V>
LLMC_ALWAYS auto lane_sum(V value) {
  return +fold_lanes(value, [](V a, V b) { return a + b; })[0];
}

template <class V>
LLMC_ALWAYS auto lane_max(V value) {
  return +fold_lanes(value, [](V a, V b) { return larger(a, b); })[0];
}

// Whether a comparison held in any lane.
LLMC_ALWAYS bool any(Ints mask) {
#if defined(LLMC_AVX512)
  return _mm512_movepi32_mask(__m512i(mask));
#elif defined(LLMC_AVX2)
  return _mm256_movemask_ps(__m256(mask));
#else
  typedef uint64_t Pair __attribute__((vector_size(16)));
  return Pair(mask)[0] | Pair(mask)[1];
#endif
}

// ---- Stored values

LLMC_ALWAYS Words load_halves(const void* from) {
#if defined(LLMC_AVX512)
  return Words(_mm512_cvtepu16_epi32(load<__m256i>(from)));
#elif defined(LLMC_AVX2)
  return Words(_mm256_cvtepu16_epi32(load<__m128i>(from)));
#else
  return __builtin_convertvector(load<Halves>(from), Words);
#endif
}

LLMC_ALWAYS Floats load_stored(const void* from) {
#if LLMC_DTYPE == 0
  return load(from);
#elif LLMC_DTYPE == 2
  return Floats(load_halves(from) << 16);
#elif defined(LLMC_AVX512)
  return _mm512_cvtph_ps(load<__m256i>(from));
#elif defined(LLMC_AVX2)
  return _mm256_cvtph_ps(load<__m128i>(from));
#elif defined(__aarch64__)
  return Floats(vcvt_f32_f16(load<float16x4_t>(from)));
#else
  const Ints half = Ints(load_halves(from)), size = half & 0x7fff;
  const Ints normal = (size << 13) + (112 << 23) + ((size >= 0x7c00) & (112 << 23));
  return Floats(Words(size < 0x400 ? Ints(to_floats(size) * 0x1p-24f) : normal) | Words(half ^ size) << 16);
#endif
}

// Rounds to nearest, ties to even.
LLMC_ALWAYS void store_stored(Stored* to, Floats value) {
#if LLMC_DTYPE == 0
  store(to, value);
#elif LLMC_DTYPE == 2
  const Words bits = Words(value), rounded = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  store(to, __builtin_convertvector(value == value ? rounded : Words{} + 0x7fc0, Halves));
#elif defined(LLMC_AVX512)
  store(to, _mm512_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
#elif defined(LLMC_AVX2)
  store(to, _mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
#else
  const Words size = Words(value) & 0x7fffffff;
  const Words normal = (size - (112 << 23) + 0xfff + (size >> 13 & 1)) >> 13;
  const Words subnormal = Words(Floats(size) + 0.5f) - Words(splat(0.5f));  // floats near 0.5 are 2^-24 apart
  const Words finite = size < (113 << 23) ? subnormal : smaller(normal, Words{} + 0x7c00);
  const Words half = (value == value ? finite : Words{} + 0x7e00) | (Words(value) ^ size) >> 16;
  store(to, __builtin_convertvector(half, Halves));
#endif
}

// E4M3 floats, divided by 256. That is their value in float16, once their bits are moved to its sign and exponent.
LLMC_ALWAYS Floats load_fp8(const void* from) {
#if defined(LLMC_AVX512)
  return _mm512_cvtph_ps(__m256i(Halves(_mm256_cvtepi8_epi16(load<__m128i>(from))) << 7 & 0xbf80));
#elif defined(LLMC_AVX2)
  return _mm256_cvtph_ps(__m128i(Halves(_mm_cvtepi8_epi16(_mm_cvtsi64_si128(load<int64_t>(from)))) << 7 & 0xbf80));
#else
  typedef uint8_t Bytes __attribute__((vector_size(kLanes)));
  const Ints code = __builtin_convertvector(load<Bytes>(from), Ints), size = code & 0x7f;
  const Ints bits = size < 8 ? Ints(to_floats(size) * 0x1p-17f) : (size << 20) + (112 << 23);
  return Floats(Words(bits) | Words(code ^ size) << 24);
#endif
}

LLMC_ALWAYS float stored_to_float(const void* from) {
  Stored lanes[kLanes] = {load<Stored>(from)};
  return load_stored(lanes)[0];
}

}  // namespace llmc
