// Elementary functions of vectors, each within a few units in the last place. NaN gives NaN.
#pragma once

#include <initializer_list>

#include "simd.h"

namespace llmc {

// Adding this to a float below 2^22 in size rounds it, and leaves the integer in the sum's low bits.
constexpr float kRounder = 0x1.8p23f;

// For x <= 0. It is exactly 1 at 0, and exactly 0 below -80, which keeps slow subnormals out of the sums that follow.
LLMC_ALWAYS Floats exp_of_negative(Floats x) {
  const Floats shifted = fma(x, splat(1.44269504f), splat(kRounder)), power = shifted - kRounder;
  const Floats rest = fma(power, splat(2.12194440e-4f), fma(power, splat(-0.693359375f), x));  // x - power * ln 2
  Floats series = splat(1.f / 720);
  LLMC_UNROLL for (float term : {1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1.f, 1.f}) series = fma(series, rest, splat(term));
  return x < -80.f ? Floats{} : series * Floats((Words(shifted) + 127) << 23);
}

LLMC_ALWAYS Floats minus_size(Floats x) { return Floats(Words(x) | 0x80000000u); }

LLMC_ALWAYS Floats sigmoid(Floats x) {
  const Floats small = exp_of_negative(minus_size(x));
  return (x < 0.f ? small : splat(1.f)) / (1.f + small);
}

LLMC_ALWAYS Floats tanh(Floats x) {
  const Floats small = exp_of_negative(2.f * minus_size(x)), far = (1.f - small) / (1.f + small), square = x * x;
  Floats series = splat(62.f / 2835);  // near 0, where 1 - small cancels
  LLMC_UNROLL for (float term : {-17.f / 315, 2.f / 15, -1.f / 3, 1.f}) series = fma(series, square, splat(term));
  return square < 0.0625f ? x * series : x < 0.f ? -far : far;
}

LLMC_ALWAYS Floats soft_cap(Floats x, float cap) { return cap * tanh(x * (1.f / cap)); }

// The normal distribution function, within 2e-7 (Abramowitz and Stegun, 26.2.17).
LLMC_ALWAYS Floats normal_share(Floats x) {
  const Floats t = 1.f / fma(minus_size(x), splat(-0.2316419f), splat(1.f));
  Floats series = splat(1.330274429f);
  LLMC_UNROLL for (float term : {-1.821255978f, 1.781477937f, -0.356563782f, 0.319381530f}) {
    series = fma(series, t, splat(term));
  }
  const Floats tail = 0.3989422804f * t * series * exp_of_negative(-0.5f * x * x);
  return x < 0.f ? tail : 1.f - tail;
}

LLMC_ALWAYS Floats activate(Floats x, Activation activation) {
  if (activation == kIdentity) return x;
  if (activation == kRelu2) return x < 0.f ? Floats{} : x * x;
  if (activation == kGelu) return x * normal_share(x);
  // (1 + tanh(u)) / 2 is sigmoid(2u).
  return x * sigmoid(activation == kSilu ? x : x * fma(x * x, splat(0.0713548163f), splat(1.59576912f)));
}

}  // namespace llmc
