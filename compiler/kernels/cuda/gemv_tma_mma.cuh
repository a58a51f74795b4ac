// A warp's product of a run, four tiles of a 4-bit band that lie in shared memory, with inputs that it holds.
//
// Unlike CodedTile, it goes a group at a time: lane (g, t) has columns 8t to 8t + 7 of the group, in rows g and g + 8.
// So each mma() lies within one group, and the codes need not be unpacked: the sums can be scaled instead.
#pragma once

#include "linear.cuh"

namespace llmc {

constexpr int kRunTiles = 4, kRunColumns = kRunTiles * kColumnTile, kRunGroups = kRunColumns / kGroup;

// For up to 8 * Eights tokens. A run is its tiles' codes, then their scales, then their offsets.
template <bool Zeros, int Eights>
struct RunProduct {
  using Tile = CodedTile<4, Zeros>;
  static constexpr int kCodeBytes = kRunTiles * Tile::kCodeBytes, kScaleBytes = kRunTiles * Tile::kScaleBytes;
  static constexpr int kBytes = kRunTiles * Tile::kSlotBytes;
  static constexpr bool kScalesSums = Eights == 1;  // for more tokens, unpacking costs less
  // A plain float16 code is a subnormal number, in units of 2^-24, or 2^-20 in row g + 8. A bfloat16 one has 128 added.
  static constexpr bool kSubnormal = kScalesSums && LLMC_DTYPE == 1;
  static constexpr float kUpperFactor = kSubnormal ? 0x1p24f : 1, kLowerFactor = kSubnormal ? 0x1p20f : 1;
  static constexpr float kMiddleCode = kSubnormal ? 8 : 136;

  Eight inputs[kRunGroups][Eights];
  float starts[kRunGroups][4];  // the middle code's product, negated: sums that start there are those of centred codes

  unsigned own_words[2], own_scales;  // addresses in the first run, for the even and the odd groups

  // `runs` is where they start in shared memory.
  __device__ __forceinline__ explicit RunProduct(unsigned runs) {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int odd = 0; odd < 2; ++odd) {
      own_words[odd] = kept(runs + Tile::place_of(lane / 4 * 4 + 2 * odd + lane % 4 / 2) * 16 + lane % 2 * 8);
    }
    own_scales = kept(runs + kCodeBytes + lane / 4 * 8);
  }

  // `x` starts at the run. Lanes beyond the last token repeat it.
  __device__ __forceinline__ void read_inputs(const Grouped& x, int tokens) {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int eight = 0; eight < Eights; ++eight) {
      const Real* own = x.first + (min(8 * eight + lane / 4, tokens - 1) * x.token_stride + lane % 4 * 8);
#pragma unroll
      for (int group = 0; group < kRunGroups; ++group) inputs[group][eight] = load<Eight>(own + group * x.group_stride);
    }
  }

  // Between read_inputs() and multiply(). It is apart because it waits for the inputs.
  __device__ __forceinline__ void find_starts() {
#pragma unroll
    for (int group = 0; group < kRunGroups * kScalesSums; ++group) {
      float start[4] = {};
      add_codes(start, {0x88888888, 0x88888888}, inputs[group][0], 0x80008000);
      memcpy(starts[group], start, sizeof(start));
    }
  }

  // Adds the products to mma()'s sums, for the caller to multiply by kUpperFactor and kLowerFactor.
  __device__ __forceinline__ void multiply(int run_at, float (&sums)[Eights][4]) const {
#pragma unroll
    for (int group = 0; group < kRunGroups; ++group) {
      const uint2 words = in_shared<uint2>(own_words[group % 2] + run_at + group / 2 * Tile::kCodeBytes);
      const auto pair_from = [&](int first) {
        const uint2 both = in_shared<uint2>(own_scales + run_at + first + group / 2 * Tile::kScaleBytes);
        return bits_as<Pair>(group % 2 ? both.y : both.x);
      };
      const Pair scales = pair_from(0), offsets = Zeros ? pair_from(kScaleBytes) : Pair{};
      if constexpr (kScalesSums) {
        float c[4];
        memcpy(c, starts[group], sizeof(c));
        add_codes(c, words, inputs[group][0]);
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          sums[0][i] += c[i] * float(i / 2 ? scales.y : scales.x);
          if (Zeros) sums[0][i] += starts[group][i] * (float(i / 2 ? offsets.y : offsets.x) * (-1 / kMiddleCode));
        }
      } else {
#pragma unroll
        for (int step = 0; step < 2; ++step) {
          Pair a[4];
          Tile{{words.x, words.y}, scales, offsets}.unpack(step, a);
#pragma unroll
          for (int i = 0; i < Eights; ++i) add_step(sums[i], a, inputs[group][i], step);
        }
      }
    }
  }

 private:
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
