// FlashAttention's online softmax for a warp's 16 rows, and attention over pages with mma().
#pragma once

#include <type_traits>

#include "attention.cuh"

namespace llmc::LLMC_STACK {

constexpr float kLog2e = 1.44269504f;

__device__ __forceinline__ float exp2_approx(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

__device__ __forceinline__ float rcp_approx(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// A softmax's denominator, given the sum of its keys' terms relative to `row_max`. A sink is one more term.
__device__ __forceinline__ float denominator(const Attention& op, int head, float row_max, float row_sum) {
  return op.sinks ? row_sum + exp2_approx(fminf(op.sinks[head] * kLog2e - row_max, 120)) : row_sum;
}

// Arrays of [n][4] are accumulator fragments, as in mma(): lane (g, t) has rows g and g + 8.
struct OnlineSoftmax {
  float out[kParts][4] = {};
  float row_max[2] = {-1e30f, -1e30f};  // scaled, and in base 2
  float row_sum[2] = {};                // only this lane's columns, until reduce_row_sums()
  float rescale[2];                     // what the last weigh() leaves for rescale_out() to do

  // Turns the raw scores of 8 * N keys, from KV index `begin` on, into unnormalized probabilities. key(n, second) says
  // which of those keys the lane has in scores[n][second] and scores[n][2 + second].
  template <int N, class Key>
  __device__ __forceinline__ void weigh(const Attention& op, const Mask (&masks)[2], int begin, float (&scores)[N][4],
                                        Key key) {
    const auto each = [&](auto visit) {
#pragma unroll
      for (int i = 0; i < 4 * N; ++i) visit(scores[i / 4][i % 4], i / 2 % 2, begin + key(i / 4, i % 2));
    };
    float unit = op.scale * kLog2e;
    if (op.softcap) {
      float softcap = op.softcap;
      asm volatile("" : "+f"(softcap));  // hoisted out of the caller's loop, what follows from it would spill registers
      const float inner = 2 * unit * rcp_approx(softcap);
      each([&](float& score, int, int) { score = fmaf(-2, rcp_approx(exp2_approx(score * inner) + 1), 1); });  // tanh
      unit = softcap * kLog2e;
    }
    if (!masks[0].sees_all(begin, begin + 8 * N) || !masks[1].sees_all(begin, begin + 8 * N)) {
      each([&](float& score, int row, int index) { score = masks[row].in_range(index) ? score : -INFINITY; });
      if (masks[0].hidden | masks[1].hidden) {
        each([&](float& score, int row, int index) { score = masks[row].tree_hides(index) ? -INFINITY : score; });
      }
    }

    float tile_max[2] = {-INFINITY, -INFINITY};
    each([&](float score, int row, int) { tile_max[row] = fmaxf(tile_max[row], score); });
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      tile_max[row] = fmaxf(tile_max[row], __shfl_xor_sync(~0u, tile_max[row], 1));
      tile_max[row] = fmaxf(tile_max[row], __shfl_xor_sync(~0u, tile_max[row], 2));
      const float next = fmaxf(row_max[row], tile_max[row] * unit);
      rescale[row] = exp2_approx(row_max[row] - next);
      row_max[row] = next;
      row_sum[row] *= rescale[row];
    }
    each([&](float& score, int row, int) { row_sum[row] += score = exp2_approx(score * unit - row_max[row]); });
  }

  // Between weigh() and adding its probabilities' values to `out`. Late in a long context, most tiles raise no maximum.
  __device__ __forceinline__ void rescale_out() {
    if (!__any_sync(~0u, rescale[0] != 1 || rescale[1] != 1)) return;
#pragma unroll
    for (int i = 0; i < 4 * kParts; ++i) out[i / 4][i % 4] *= rescale[i / 2 % 2];
  }

  __device__ __forceinline__ void reduce_row_sums() {
#pragma unroll
    for (int i = 0; i < 4; ++i) row_sum[i % 2] += __shfl_xor_sync(~0u, row_sum[i % 2], 1 + i / 2);
  }
};

// A page's probabilities, two accumulator fragments, as the A fragment that multiplies its values.
__device__ __forceinline__ void as_a_fragment(const float (*scores)[4], Pair (&a)[4]) {
#pragma unroll
  for (int i = 0; i < 4; ++i) a[i] = pair_of(scores[i / 2][i % 2 * 2], scores[i / 2][i % 2 * 2 + 1]);
}

struct Four {
  Pair pair[2];
};

// A lane's B fragments of pages that lie one after another. Lane t reads the values of tokens 4t to 4t + 3 in one load,
// so it must hold those tokens' scores: column c of a page's n-th MMA is token 4 * (c / 2) + 2n + c % 2.
struct PageFragments {
  const Eight* first;

  __device__ __forceinline__ Eight keys(int page, int n, int chunk) const {
    const unsigned g = threadIdx.x % 32 / 4, own = key_offset(kCachedDim, g / 2 * 4 + g % 2, threadIdx.x % 4 * 8);
    // The swizzle is linear in XOR, so one register serves both n.
    return load<Eight>(elements(page) + (own ^ key_offset(kCachedDim, 2 * n, 0)) +
                       key_offset(kCachedDim, 0, 32 * chunk));
  }
  __device__ __forceinline__ Four values(int page, int part) const {
    using Raw = std::conditional_t<sizeof(Four) == 8, uint2, uint4>;
    const unsigned own = value_offset(kCachedDim, threadIdx.x % 4 * 4, threadIdx.x % 32 / 4);
    const Raw raw = *reinterpret_cast<const Raw*>(elements(page) + own + 8 * part * kPageTokens);
    return bits_as<Four>(raw);
  }

 private:
  __device__ __forceinline__ const Real* elements(int page) const {
    return reinterpret_cast<const Real*>(first + page * kPageEights);
  }
};

// One page's fragments in registers, so that all their loads are issued at once.
struct LoadedFragments {
  Eight all_keys[2][kChunks];
  Four all_values[kParts];

  __device__ __forceinline__ explicit LoadedFragments(const PageFragments& page) {
#pragma unroll
    for (int i = 0; i < 2 * kChunks; ++i) all_keys[i % 2][i / 2] = page.keys(0, i % 2, i / 2);
#pragma unroll
    for (int part = 0; part < kParts; ++part) all_values[part] = page.values(0, part);
  }
  __device__ __forceinline__ Eight keys(int, int n, int chunk) const { return all_keys[n][chunk]; }
  __device__ __forceinline__ Four values(int, int part) const { return all_values[part]; }
};

// A warp's attention with mma(), its queries being in registers.
struct WarpAttention : OnlineSoftmax {
  Pair queries[2 * kChunks][4];

  // Lane t gives part 4 * chunk + t of row g, or if `lower` of row g + 8.
  __device__ __forceinline__ void set_queries(int lower, int chunk, const Eight& dims) {
#pragma unroll
    for (int i = 0; i < 4; ++i) queries[2 * chunk + i / 2][i % 2 * 2 + lower] = dims.pair[i];
  }

  // Attends to `Pages` pages, the first of which starts at KV index `begin`.
  template <int Pages, class Fragments>
  __device__ __forceinline__ void attend(const Attention& op, const Mask (&masks)[2], int begin,
                                         const Fragments& pages) {
    float scores[2 * Pages][4] = {};
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
#pragma unroll
      for (int n = 0; n < 2 * Pages; ++n) {
        const Eight keys = pages.keys(n / 2, n % 2, chunk);
        mma(scores[n], queries[2 * chunk], keys.pair[0], keys.pair[1]);
        mma(scores[n], queries[2 * chunk + 1], keys.pair[2], keys.pair[3]);
      }
    }
    const int own = threadIdx.x % 4 * 4;
    weigh(op, masks, begin, scores,
          [&](int n, int second) { return own + (n / 2 * kPageTokens + n % 2 * 2 + second); });
    rescale_out();
#pragma unroll
    for (int page = 0; page < Pages; ++page) {
      Pair probabilities[4];
      as_a_fragment(scores + 2 * page, probabilities);
#pragma unroll
      for (int part = 0; part < kParts; ++part) {
        const Four values = pages.values(page, part);
        mma(out[part], probabilities, values.pair[0], values.pair[1]);
      }
    }
  }
};

}  // namespace llmc::LLMC_STACK
