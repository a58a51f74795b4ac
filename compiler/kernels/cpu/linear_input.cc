// Brings a token's input into the form that the GEMM kernels read.
#include "linear.h"
#include "vector_math.h"

namespace llmc {
namespace {

constexpr int kGroupVectors = kGroup / kLanes;

// Keeps the low byte of each lane.
LLMC_ALWAYS void store_bytes(int8_t* to, Ints value) {
#if defined(LLMC_AVX2)
  const __m128i halves =
      _mm_packs_epi32(_mm256_castsi256_si128(__m256i(value)), _mm256_extracti128_si256(__m256i(value), 1));
  store(to, _mm_cvtsi128_si64(_mm_packs_epi16(halves, halves)));
#else
  typedef int8_t Narrow __attribute__((vector_size(kLanes)));
  store(to, __builtin_convertvector(value, Narrow));
#endif
}

LLMC_ALWAYS void quantize_group(const float* x, const Matrix& weight, int group, Int8Block& out) {
  // Sizes are compared as integers, so that a NaN wins, becomes the scale, and reaches the token's outputs.
  Ints sizes = {};
  LLMC_UNROLL for (int v = 0; v < kGroupVectors; ++v) sizes = larger(sizes, load<Ints>(x + v * kLanes) & 0x7fffffff);
  const float largest = Floats(splat(lane_max(sizes)))[0];
  const float inverse = 127 / larger(largest, 1e-30f);
  Ints sums = {};
  LLMC_UNROLL for (int v = 0; v < kGroupVectors; ++v) {
    const Words codes = Words(fma(load(x + v * kLanes), splat(inverse), splat(kRounder))) - Words(splat(kRounder));
    store_bytes(out.codes + group * kGroup + v * kLanes, Ints(codes));
    sums = Ints(Words(sums) + codes);
  }
  const int zero = weight.fp4 ? kFp4Zero : weight.zeros ? 1 : 1 << (weight.bits - 1);
  out.scale[group] = largest * (weight.fp4 ? 0.5f / 127 : 1.f / 127);
  out.offset[group] = float(int32_t(-lane_sum(Words(sums)) * zero)) * out.scale[group];
}

}  // namespace

void encode_group(const float* x, const Matrix& weight, int group, void* block) {
  if (weight.bits) return quantize_group(x, weight, group, *static_cast<Int8Block*>(block));
  memcpy(static_cast<FloatBlock*>(block)->values + group * kGroup, x, kGroup * sizeof(float));
}

void encode_input(const float* row, int width, const int32_t* permutation, const Matrix& matrix, void* out,
                  int stride) {
  const Matrix weight = matrix;  // a copy, which the stores of bytes cannot alias
  for (int first = 0, index = 0; first < weight.columns; first += kColumnTile, index += stride) {
    alignas(kCacheLine) float picked[kColumnTile];
    const float* x = picked;
    if (permutation) {
      for (int i = 0; i < kColumnTile; ++i) {
        const uint32_t source = permutation[first + i];
        picked[i] = source < uint32_t(width) ? row[source] : 0;
      }
    } else if (first + kColumnTile > width) {
      for (int i = 0; i < kColumnTile; ++i) picked[i] = first + i < width ? row[first + i] : 0;
    } else {
      x = row + first;
    }
    if (weight.bits) {
      LLMC_UNROLL for (int group = 0; group < kBlockGroups; ++group) {
        quantize_group(x + group * kGroup, weight, group, static_cast<Int8Block*>(out)[index]);
      }
    } else {
      memcpy(static_cast<FloatBlock*>(out) + index, x, sizeof(FloatBlock));
    }
  }
}

}  // namespace llmc
