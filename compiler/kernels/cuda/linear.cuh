// What the GEMV and GEMM kernels share: the prologue (norm, permutation, padding) and the epilogue (bias, activation,
// gate, residual).
#pragma once

#include "matrix.cuh"
#include "norm.cuh"
#include "wgmma.cuh"

namespace llmc {

constexpr int kGemvTokens = 16;
// Up to these sizes, each block of the GEMV prepares the input itself, in shared memory.
constexpr int kStagedTokens = 2;  // every block repeats that work, which pays only for so few
constexpr int kStagedBytes = (LLMC_SM >= 80 ? 32 : 16) << 10;

// A strided view of the inputs, in groups of kGroup columns. Strides count elements.
struct Grouped {
  const Real* first;
  int token_stride, group_stride;
};

// The layout of prepared inputs: row-major; the same in wgmma_column()'s order; or [groups, tokens, kGroup].
enum class Order { kRows, kWgmma, kGroups };

// `x` is the prepared input, [tokens, weight.columns].
// Up to kGemvTokens tokens. With a null `x`, each block prepares the input itself.
void gemv(const Linear& op, const Real* x);
// Hopper's GEMV, which exists only with kWgmma. `x` is unused if gemv_tma_fuses_norm().
bool gemv_tma_supports(const Linear& op);
bool gemv_tma_fuses_norm(const Linear& op);
void gemv_tma(const Linear& op, const Grouped& x);
// Any number of tokens. With kWgmma, `x` is in Order::kWgmma.
void gemm(const Linear& op, const Real* x, Scratch scratch);
// Adds up split-K partial sums, [splits, tokens, weight.rows], and applies the epilogue.
void split_k_reduce(const Linear& op, const float* sums, int splits);

// The block norms, permutes and pads one token's input into `all` tokens' array. `gamma` is from first_gamma().
template <Order Into = Order::kRows>
__device__ __forceinline__ void prepare_input(const Linear& op, int token, const Floats& gamma, Real* all) {
  Real* const out = all + int64_t(token) * (Into == Order::kGroups ? kGroup : op.weight.columns);
  const auto place = [&](int j) {
    if (Into == Order::kGroups) return j / kGroup * kGroup * op.tokens + j % kGroup;
    return Into == Order::kWgmma ? wgmma_column(j & ~1) + j % 2 : j;
  };
  const auto fill = [&](auto one, auto eight) {
    if (op.permutation) {
      for (int j = threadIdx.x; j < op.weight.columns; j += blockDim.x) out[place(j)] = Real(one(op.permutation[j]));
      return;
    }
#pragma unroll 2
    for (int j = 8 * threadIdx.x; j < op.weight.columns; j += 8 * blockDim.x) {
      const Eight values = j < op.width ? eight(j) : narrowed(Floats{});
      if constexpr (Into == Order::kWgmma) {
#pragma unroll
        for (int i = 0; i < 4; ++i) *reinterpret_cast<Pair*>(out + wgmma_column(j + 2 * i)) = values.pair[i];
      } else {
        store(out + place(j), values);
      }
    }
  };
  if (op.norm.weight) {
    const RowNorm row(static_cast<const float*>(op.x) + int64_t(token) * op.width, op.width, op.norm, gamma);
    fill([&](int j) { return row.one(j); }, [&](int j) { return narrowed(row.eight(j)); });
  } else {
    const Real* row = static_cast<const Real*>(op.x) + int64_t(token) * op.width;
    fill([&](int j) { return float(row[j]); }, [&](int j) { return load<Eight>(row + j); });
  }
}

// The matrix row of an output. If gated, that is the gate's row, and the up projection's is kBandRows further.
__device__ __forceinline__ int row_of(const Linear& op, int output) {
  return op.gated ? output / kBandRows * kStripRows + output % kBandRows : output;
}

// The epilogue without the residual. If gated, `value` is the gate's sum and `other` the up projection's.
__device__ __forceinline__ float activated(const Linear& op, int row, float value, float other) {
  if (op.bias) {
    value += op.bias[row];
    if (op.gated) other += op.bias[row + kBandRows];
  }
  if (op.activation == kGelu) {
    value *= 0.5f * (1 + erff(0.70710678f * value));
  } else if (op.activation != kIdentity) {  // both are value * sigmoid(something)
    const float inner = op.activation == kSilu ? value : 1.5957691216f * value * (1 + 0.044715f * value * value);
    value = __fdividef(value, 1 + __expf(-inner));
  }
  return op.gated ? value * other : value;
}

__device__ __forceinline__ float residual_of(const Linear& op, int token, int output) {
  return op.residual ? op.residual[int64_t(token) * op.outputs + output] : 0.f;
}

__device__ __forceinline__ void write_output(const Linear& op, int token, int output, float value) {
  const int64_t at = int64_t(token) * op.outputs + output;
  if (op.float_out) {
    static_cast<float*>(op.out)[at] = value;
  } else {
    static_cast<Real*>(op.out)[at] = Real(value);
  }
}

// The whole epilogue for eight neighbouring outputs. `value` and `other` are as in activated().
__device__ __forceinline__ void epilogue_eight(const Linear& op, int token, int output, const Floats& value,
                                               const Floats& other) {
  const int64_t at = int64_t(token) * op.outputs + output;
  Floats out = op.residual ? load<Floats>(op.residual + at) : Floats{};
#pragma unroll
  for (int i = 0; i < 8; ++i) out.at[i] += activated(op, row_of(op, output) + i, value.at[i], other.at[i]);
  if (op.float_out) {
    store(static_cast<float*>(op.out) + at, out);
  } else {
    store(static_cast<Real*>(op.out) + at, narrowed(out));
  }
}

// sums[band][group of 8 tokens] += tiles[band] * x, where input(group, half) gives 8 of the lane's 16 inputs.
template <class Tile, int Bands, int Groups, class Input>
__device__ __forceinline__ void multiply(float (&sums)[Bands][Groups][4], const Tile (&tiles)[Bands], Input input) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    Pair a[Bands][2][4];
#pragma unroll
    for (int i = 0; i < 2 * Bands; ++i) tiles[i / 2].unpack(2 * half + i % 2, a[i / 2][i % 2]);
#pragma unroll
    for (int group = 0; group < Groups; ++group) {
      const Eight x = input(group, half);
#pragma unroll
      for (int i = 0; i < 2 * Bands; ++i) {
        const int band = i % Bands, step = i / Bands;
        mma(sums[band][group], a[band][step], x.pair[2 * step], x.pair[2 * step + 1]);
      }
    }
  }
}

}  // namespace llmc
