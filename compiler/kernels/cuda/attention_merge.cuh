// Split-KV: results over parts of a context, and how they are merged.
#pragma once

#include "attention_softmax.cuh"

namespace llmc::LLMC_STACK {

constexpr int kMergeThreads = 128, kQuads = kValueDim / 4;  // a thread merges four dims of a row

// A row's attention over some of the pages, not yet divided by row_sum.
struct alignas(16) Partial {
  float out[kCachedValueDim];
  float row_max, row_sum;
};

// Four dims of a row, merged over partial results.
struct Merged {
  float4 out = {};
  float row_max = -1e30f, row_sum = 0;

  // Merges min(count, Max) partials, which lie `stride` apart. All their loads are issued at once.
  template <int Max>
  __device__ __forceinline__ void add(const Partial* partials, int stride, int count, int dim) {
    float4 outs[Max];
    float2 states[Max];
#pragma unroll
    for (int i = 0; i < Max; ++i) {
      const Partial& partial = partials[min(i, count - 1) * stride];
      states[i] = *reinterpret_cast<const float2*>(&partial.row_max), outs[i] = load<float4>(partial.out + dim);
    }
    const float before = row_max;
#pragma unroll
    for (int i = 0; i < Max; ++i) row_max = fmaxf(row_max, states[i].x);
    const float rescale = exp2_approx(before - row_max);
    out = {rescale * out.x, rescale * out.y, rescale * out.z, rescale * out.w}, row_sum *= rescale;
#pragma unroll
    for (int i = 0; i < Max; ++i) {
      const float w = i < count ? exp2_approx(states[i].x - row_max) : 0;
      out = {out.x + w * outs[i].x, out.y + w * outs[i].y, out.z + w * outs[i].z, out.w + w * outs[i].w};
      row_sum += w * states[i].y;
    }
  }

  // Merges what each aligned group of `Lanes` lanes has.
  template <int Lanes>
  __device__ __forceinline__ void add_lanes() {
    const unsigned group = ~0u >> (32 - Lanes) << threadIdx.x % 32 / Lanes * Lanes;
    const float own_max = row_max;
#pragma unroll
    for (int distance = Lanes / 2; distance; distance /= 2) {
      row_max = fmaxf(row_max, __shfl_xor_sync(group, row_max, distance));
    }
    const auto total = [&, weight = exp2_approx(own_max - row_max)](float x) {
      x *= weight;
#pragma unroll
      for (int distance = Lanes / 2; distance; distance /= 2) x += __shfl_xor_sync(group, x, distance);
      return x;
    };
    out = {total(out.x), total(out.y), total(out.z), total(out.w)}, row_sum = total(row_sum);
  }

  __device__ __forceinline__ void write(const Attention& op, int head, Real* to) const {
    const float inverse_sum = __fdividef(1, denominator(op, head, row_max, row_sum));
    reinterpret_cast<Pair*>(to)[0] = pair_of(out.x * inverse_sum, out.y * inverse_sum);
    reinterpret_cast<Pair*>(to)[1] = pair_of(out.z * inverse_sum, out.w * inverse_sum);
  }
};

}  // namespace llmc::LLMC_STACK
