// The TMA GEMV's inner loop: a warp multiplies a slice (four tiles of a band, in shared memory) by inputs that it holds
// in registers.
//
// With 4 bits and up to 8 tokens it goes a quantization group at a time: lane (g, t) has columns 8t to 8t + 7 of the
// group, in rows g and g + 8. So each MMA has one scale for each row, and can take the raw codes: its result is scaled
// instead. Otherwise it goes a tile at a time, and a lane has the columns that QuantizedTile gives it.
#pragma once

#include "linear.cuh"

namespace llmc {

constexpr int kSliceTiles = 4, kSliceColumns = kSliceTiles * kColumnTile, kSliceGroups = kSliceColumns / kGroup;

// For up to 8 * TokenGroups tokens. A slice is its tiles' codes, then their scales, then their offsets.
template <class Tile, int TokenGroups>
struct WarpMma {
  static constexpr bool kZeros = Tile::kZeros, kSmallGroups = Tile::kGroupSize < kGroup;
  static constexpr int kCodeBytes = kSliceTiles * Tile::kCodeBytes, kScaleBytes = kSliceTiles * Tile::kScaleBytes;
  static constexpr int kBytes = kSliceTiles * Tile::kSlotBytes;
  // Tiles also read row-major inputs in whole lines, which counts when there are many.
  static constexpr bool kByTiles = Tile::kBits != 4 || TokenGroups > 1;
  // For more tokens, dequantizing the codes costs less; and other formats' codes cannot be multiplied raw.
  static constexpr bool kScalesSums = TokenGroups == 1 && Tile::kPlainInt4;
  // Read as float16, a raw code is a subnormal in units of 2^-24, or 2^-20 in row g + 8. In bfloat16 it has 128 added.
  static constexpr bool kSubnormal = kScalesSums && LLMC_DTYPE == 1;
  static constexpr float kUpperFactor = kSubnormal ? 0x1p24f : 1, kLowerFactor = kSubnormal ? 0x1p20f : 1;
  static constexpr float kZeroCode = kSubnormal ? 8 : 136;

  Eight inputs[kSliceGroups][TokenGroups];
  float zero_terms[kSliceGroups][4];  // -kZeroCode * sum(inputs): an MMA that starts from this centres its codes

  unsigned own_words[2], own_scales;  // addresses in stage 0; words for the even and the odd groups

  // `stages` is the address of the warp's pipeline in shared memory.
  __device__ __forceinline__ explicit WarpMma(unsigned stages) {
    const int lane = threadIdx.x % 32;
    if constexpr (kByTiles) {
      own_words[0] = own_words[1] = keep_in_register(stages + Tile::place_of(lane) * 16);
      own_scales = keep_in_register(stages + kCodeBytes + lane / Tile::kScaleLanes * 4);
    } else {
#pragma unroll
      for (int odd = 0; odd < 2; ++odd) {
        own_words[odd] =
            keep_in_register(stages + Tile::place_of(lane / 4 * 4 + 2 * odd + lane % 4 / 2) * 16 + lane % 2 * 8);
      }
      own_scales =
          keep_in_register(stages + kCodeBytes + (kSmallGroups ? lane / 4 * 16 + lane % 4 / 2 * 4 : lane / 4 * 8));
    }
  }

  // The lane's inputs[i] start at first_input() + input_after(i), in a slice whose groups are `stride` apart.
  static __device__ __forceinline__ int first_input(int stride) {
    const int t = threadIdx.x % 4;
    return kByTiles ? t / 2 * stride + t % 2 * 16 : t * 8;
  }
  static __device__ __forceinline__ int input_after(int i, int stride) {
    return kByTiles ? i / 2 * 2 * stride + i % 2 * 8 : i * stride;
  }

  // `x` starts at the slice. Lanes beyond the last token repeat it.
  __device__ __forceinline__ void read_inputs(const Grouped& x, int tokens) {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int token_group = 0; token_group < TokenGroups; ++token_group) {
      const int token = min(8 * token_group + lane / 4, tokens - 1);
      const Real* own = x.first + (token * x.token_stride + first_input(x.group_stride));
#pragma unroll
      for (int group = 0; group < kSliceGroups; ++group)
        inputs[group][token_group] = load<Eight>(own + input_after(group, x.group_stride));
    }
  }

  // Call it between read_inputs() and multiply(), as late as possible: it stalls until the inputs have arrived.
  __device__ __forceinline__ void compute_zero_terms() {
#pragma unroll
    for (int group = 0; group < kSliceGroups * kScalesSums; ++group) {
      float start[4] = {};
      add_codes(start, {0x88888888, 0x88888888}, inputs[group][0], 0x80008000);
      memcpy(zero_terms[group], start, sizeof(start));
    }
  }

  // Accumulates into `sums`. The caller multiplies row g by kUpperFactor, and row g + 8 by kLowerFactor.
  __device__ __forceinline__ void multiply(int stage_at, float (&sums)[TokenGroups][4]) const {
    if constexpr (kByTiles) {
      multiply_tiles(stage_at, sums);
    } else {
      multiply_groups(stage_at, sums);
    }
  }

 private:
  __device__ __forceinline__ void multiply_tiles(int stage_at, float (&sums)[TokenGroups][4]) const {
#pragma unroll
    for (int tile = 0; tile < kSliceTiles; ++tile) {
      const Tile weights = Tile::from_shared(own_words[0] + stage_at + tile * Tile::kCodeBytes,
                                             own_scales + stage_at + tile * Tile::kScaleBytes, kScaleBytes);
#pragma unroll
      for (int step = 0; step < 4; ++step) {
        Pair a[4];
        weights.unpack(step, a);
#pragma unroll
        for (int i = 0; i < TokenGroups; ++i) add_step(sums[i], a, inputs[2 * tile + step / 2][i], step % 2);
      }
    }
  }

  __device__ __forceinline__ void multiply_groups(int stage_at, float (&sums)[TokenGroups][4]) const {
#pragma unroll
    for (int group = 0; group < kSliceGroups; ++group) {
      const uint2 words = in_shared<uint2>(own_words[group % 2] + stage_at + group / 2 * Tile::kCodeBytes);
      const auto pair_from = [&](int first) {
        const unsigned tile_scales = own_scales + stage_at + first + group / 2 * Tile::kScaleBytes;
        if (kSmallGroups) return bits_as<Pair>(in_shared<unsigned>(tile_scales + group % 2 * 8));
        const uint2 both = in_shared<uint2>(tile_scales);
        return bits_as<Pair>(group % 2 ? both.y : both.x);
      };
      const Pair scales = pair_from(0), offsets = kZeros ? pair_from(kScaleBytes) : Pair{};
      if constexpr (kScalesSums) {
        float c[4];
        memcpy(c, zero_terms[group], sizeof(c));
        add_codes(c, words, inputs[group][0]);
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          sums[0][i] += c[i] * float(i / 2 ? scales.y : scales.x);
          if (kZeros) sums[0][i] += zero_terms[group][i] * (float(i / 2 ? offsets.y : offsets.x) * (-1 / kZeroCode));
        }
      } else {
#pragma unroll
        for (int step = 0; step < 2; ++step) {
          Pair a[4];
          Tile{{words.x, words.y}, scales, offsets}.unpack(step, a);
          add_step(sums[0], a, inputs[group][0], step);
        }
      }
    }
  }

  static __device__ __forceinline__ void add_step(float (&c)[4], const Pair (&a)[4], const Eight& x, int step) {
    mma(c, a, x.pair[2 * step], x.pair[2 * step + 1]);
  }

  static __device__ __forceinline__ void add_codes(float (&c)[4], uint2 words, const Eight& x, unsigned sign = 0) {
#pragma unroll
    for (int step = 0; step < 2; ++step) {
      const unsigned word = step ? words.y : words.x;
      Pair a[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        a[i] = kSubnormal ? bits_as<Pair>((word >> i / 2 * 8 & 0x000f000fu << i % 2 * 4) | sign)
                          : Tile::masked(word >> 4 * i, 0x000f000f, 0x43004300 | sign);
      }
      add_step(c, a, x, step);
    }
  }
};

}  // namespace llmc
