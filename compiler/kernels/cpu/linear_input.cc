// Brings a token's input into the form that the GEMM kernels read.
#include "linear.h"
#include "vector_math.h"

namespace llmc {
namespace {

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

template <int kSize>
LLMC_ALWAYS void quantize_group(const float* x, const Matrix& weight, int group, Int8Block<kSize>& out) {
  constexpr int kGroupVectors = kSize / kLanes;
  // Sizes are compared as integers, so that a NaN wins, becomes the scale, and reaches the token's outputs.
  Ints sizes = {};
  LLMC_UNROLL for (int v = 0; v < kGroupVectors; ++v) sizes = larger(sizes, load<Ints>(x + v * kLanes) & 0x7fffffff);
  const float largest = Floats(splat(lane_max(sizes)))[0];
  const float inverse = 127 / larger(largest, 1e-30f);
  Ints sums = {};
  LLMC_UNROLL for (int v = 0; v < kGroupVectors; ++v) {
    const Words codes = Words(fma(load(x + v * kLanes), splat(inverse), splat(kRounder))) - Words(splat(kRounder));
    store_bytes(out.codes + group * kSize + v * kLanes, Ints(codes));
    sums = Ints(Words(sums) + codes);
  }
  const int middle = weight.coding == kFp4 ? kFp4Zero : weight.coding == kNl4 ? kNl4Zero : 1 << (weight.bits - 1);
  const int zero = weight.zeros ? 1 : middle;
  out.scale[group] = largest * (weight.coding == kFp4 ? 0.5f / 127 : 1.f / 127);
  out.offset[group] = float(int32_t(-lane_sum(Words(sums)) * zero)) * out.scale[group];
}

// 32 inputs, as one half of a block.
LLMC_ALWAYS void encode_half(const float* x, const Matrix& weight, int half, void* block) {
  constexpr int kSmall = kGroup / 2;
  if (!takes_int8(weight)) {
    memcpy(static_cast<FloatBlock*>(block)->values + half * kGroup, x, kGroup * sizeof(float));
  } else if (weight.group == kGroup) {
    quantize_group(x, weight, half, *static_cast<Int8Block<kGroup>*>(block));
  } else {
    LLMC_UNROLL for (int i = 0; i < 2; ++i) {
      quantize_group(x + i * kSmall, weight, 2 * half + i, *static_cast<Int8Block<kSmall>*>(block));
    }
  }
}

}  // namespace

void encode_group(const float* x, const Matrix& weight, int group, void* block) {
  encode_half(x, weight, group, block);
}

void encode_input(const float* row, int width, const int32_t* permutation, const Matrix& matrix, void* out,
                  int stride) {
  const Matrix weight = matrix;  // a copy, which the stores of bytes cannot alias
  const int64_t block_bytes = input_block_bytes(weight);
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
    char* const block = static_cast<char*>(out) + index * block_bytes;
    LLMC_UNROLL for (int half = 0; half < kBlockGroups; ++half) encode_half(x + half * kGroup, weight, half, block);
  }
}

}  // namespace llmc
