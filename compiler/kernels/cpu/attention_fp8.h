// E4M3 floats, as an FP8 cache holds them: a sign, 4 bits of exponent and 3 of mantissa, up to 448.
#pragma once

#include "simd.h"

namespace llmc {

typedef int8_t Fp8s __attribute__((vector_size(kLanes)));

// load_small_fp8() gives values that are too small by this factor, which its caller can apply once to a whole sum.
constexpr float kSmallFp8Unit = 256;

// A code's bits, moved into the places that they have in a float16.
LLMC_ALWAYS Floats load_small_fp8(const void* from) {
#if defined(LLMC_AVX512)
  return _mm512_cvtph_ps(__m256i(Halves(_mm256_cvtepi8_epi16(load<__m128i>(from))) << 7 & 0xbf80));
#elif defined(LLMC_AVX2)
  return _mm256_cvtph_ps(__m128i(Halves(_mm_cvtepi8_epi16(_mm_cvtsi64_si128(load<int64_t>(from)))) << 7 & 0xbf80));
#else
  const Ints code = __builtin_convertvector(load<Fp8s>(from), Ints), size = code & 0x7f;
  const Ints magnitude = size < 8 ? Ints(to_floats(size) * 0x1p-17f) : (size << 20) + (112 << 23);
  return Floats(magnitude | (code & INT32_MIN));
#endif
}

// Rounds to nearest, ties to even. What is too large, and NaN, becomes 448.
LLMC_ALWAYS void store_fp8(void* to, Floats value) {
  const Words size = smaller(Words(value) & 0x7fffffff, Words(splat(448.f)));
  const Words normal = (size - (120 << 23) + 0x7ffff + (size >> 20 & 1)) >> 20;
  const Words subnormal = Words(Floats(size) + 0x1p14f) - Words(splat(0x1p14f));  // floats near 2^14 are 2^-9 apart
  store(to, __builtin_convertvector((size < (121 << 23) ? subnormal : normal) | (Words(value) >> 24 & 0x80), Fp8s));
}

}  // namespace llmc
