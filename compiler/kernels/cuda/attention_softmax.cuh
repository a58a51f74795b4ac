// FlashAttention's online softmax for a warp's 16 rows.
#pragma once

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
template <int Parts>
struct OnlineSoftmax {
  float out[Parts][4] = {};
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
    for (int i = 0; i < 4 * Parts; ++i) out[i / 4][i % 4] *= rescale[i / 2 % 2];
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

}  // namespace llmc::LLMC_STACK
