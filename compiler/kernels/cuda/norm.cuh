// RMS norm or layer norm of one row, by one block.
#pragma once

#include "numbers.cuh"

namespace llmc {

// The norm's weights (gamma) for a thread's first eight columns. Prefetches the rest. Call it before pdl_wait().
__device__ __forceinline__ Floats first_gamma(const Norm& norm, int width) {
  if (!norm.weight || 8 * threadIdx.x >= width) return {};
  for (int column = 8 * (threadIdx.x + blockDim.x); column < width; column += 8 * blockDim.x) {
    prefetch(norm.weight + column);
  }
  return load<Floats>(norm.weight + 8 * threadIdx.x);
}

struct RowNorm {
  const float* x;
  Norm norm;
  Floats gamma;
  float mean = 0, scale;

  // Every thread of the block takes part.
  __device__ __forceinline__ RowNorm(const float* x, int width, const Norm& norm, const Floats& gamma)
      : x(x), norm(norm), gamma(gamma) {
    if (norm.bias) mean = average(width, [](float value) { return value; });
    scale = rsqrtf(average(width, [&](float value) { return (value - mean) * (value - mean); }) + norm.eps);
  }

  __device__ __forceinline__ float one(int column) const {
    return (x[column] - mean) * scale * norm.weight[column] + (norm.bias ? norm.bias[column] : 0.f);
  }

  __device__ __forceinline__ Floats eight(int column) const {
    Floats out = load<Floats>(x + column);
    const Floats weight = column == 8 * threadIdx.x ? gamma : load<Floats>(norm.weight + column);
    const Floats bias = norm.bias ? load<Floats>(norm.bias + column) : Floats{};
#pragma unroll
    for (int i = 0; i < 8; ++i) out.at[i] = (out.at[i] - mean) * scale * weight.at[i] + bias.at[i];
    return out;
  }

 private:
  template <class Term>
  __device__ __forceinline__ float average(int width, Term term) const {
    float sum = 0;
#pragma unroll 2
    for (int column = 8 * threadIdx.x; column < width; column += 8 * blockDim.x) {
      const Floats values = load<Floats>(x + column);
#pragma unroll
      for (int i = 0; i < 8; ++i) sum += term(values.at[i]);
    }
    return block_sum(sum) / width;
  }
};

}  // namespace llmc
