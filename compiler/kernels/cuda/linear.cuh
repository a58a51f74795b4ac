// What the ways of multiplying by a matrix share: the work before the product, and after it.
#pragma once

#include "matrix.cuh"
#include "norm.cuh"
#include "wgmma.cuh"

namespace llmc {

constexpr int kNarrowTokens = 16;
// Up to these sizes, each block of the GEMV prepares the input itself, in shared memory.
constexpr int kStagedTokens = 2;  // every block repeats that work, which pays only for so few
constexpr int kStagedBytes = (LLMC_SM >= 80 ? 32 : 16) << 10;

// Inputs in groups of kGroup columns, which need not lie together.
struct Grouped {
  const Real* first;
  int token_stride, group_stride;
};

// How prepared inputs lie: as rows; as rows in the order of for_warpgroups(); or as [groups, tokens, kGroup].
enum class Order { kRows, kWarpgroups, kGroups };

// `x` is the prepared input, [tokens, weight.columns].
// Up to kNarrowTokens: a block has a run of bands and all their columns. A null `x` has it prepare the input itself.
void narrow_product(const Linear& op, const Real* x);
// The same on Hopper, for a matrix that streams(). `x` is unused if stream_norms(). Only with kWarpgroups.
bool streams(const Linear& op);
bool stream_norms(const Linear& op);
void stream_product(const Linear& op, const Grouped& x);
// Any count: a block has 128 rows, some of their columns, and up to 128 tokens. With kWarpgroups, `x` is in that Order.
void wide_product(const Linear& op, const Real* x, Scratch scratch);
// Writes the outputs from `parts` arrays of [tokens, weight.rows] that add up to the product.
void finish_outputs(const Linear& op, const float* sums, int parts);

// The block norms, permutes and pads one token's input, into `all` tokens' array. `gains` are from first_gains().
template <Order Into = Order::kRows>
__device__ __forceinline__ void prepare_input(const Linear& op, int token, const Floats& gains, Real* all) {
  Real* const out = all + int64_t(token) * (Into == Order::kGroups ? kGroup : op.weight.columns);
  const auto place = [&](int j) {
    if (Into == Order::kGroups) return j / kGroup * kGroup * op.tokens + j % kGroup;
    return Into == Order::kWarpgroups ? for_warpgroups(j & ~1) + j % 2 : j;
  };
  const auto fill = [&](auto one, auto eight) {
    if (op.permutation) {
      for (int j = threadIdx.x; j < op.weight.columns; j += blockDim.x) out[place(j)] = Real(one(op.permutation[j]));
      return;
    }
#pragma unroll 2
    for (int j = 8 * threadIdx.x; j < op.weight.columns; j += 8 * blockDim.x) {
      const Eight values = j < op.width ? eight(j) : narrowed(Floats{});
      if constexpr (Into == Order::kWarpgroups) {
#pragma unroll
        for (int i = 0; i < 4; ++i) *reinterpret_cast<Pair*>(out + for_warpgroups(j + 2 * i)) = values.pair[i];
      } else {
        store(out + place(j), values);
      }
    }
  };
  if (op.norm.weight) {
    const RowNorm row(static_cast<const float*>(op.x) + int64_t(token) * op.width, op.width, op.norm, gains);
    fill([&](int j) { return row.one(j); }, [&](int j) { return narrowed(row.eight(j)); });
  } else {
    const Real* row = static_cast<const Real*>(op.x) + int64_t(token) * op.width;
    fill([&](int j) { return float(row[j]); }, [&](int j) { return load<Eight>(row + j); });
  }
}

// The matrix row behind an output; if gated, that of its gate, the other factor's being a band further.
__device__ __forceinline__ int row_of(const Linear& op, int output) {
  return op.gated ? output / kBandRows * kStripRows + output % kBandRows : output;
}

// An output, but for the residual, from its row's product and, if gated, the other factor's.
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

// Writes eight neighbouring outputs, from their rows' products and, if gated, the other factors'.
__device__ __forceinline__ void write_eight(const Linear& op, int token, int output, const Floats& value,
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

// sums[band][group of 8 tokens] += tiles[band] * x, input(group, half) being half of the lane's 16 inputs.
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
