// What the GEMV and GEMM kernels share: the prologue (norm, permutation, padding) and the epilogue (bias, activation,
// gate, residual).
#pragma once

#include "matrix.cuh"
#include "norm.cuh"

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

// The layout of prepared inputs.
enum class Order {
  kRows,    // [tokens, columns]
  kGroups,  // [groups, tokens, kGroup]
  kWgmma,   // [column tiles, tokens, kColumnTile], as wgmma_offset() says
};

constexpr Order kGemmOrder = kWgmma ? Order::kWgmma : Order::kRows;

// Whether a private `x` or `out` is in Order::kWgmma. With fewer tokens, a GEMV may be the reader.
__host__ __device__ __forceinline__ bool in_wgmma_order(const Linear& op, bool is_private) {
  return kWgmma && is_private && op.tokens > 32;
}

// Where an input goes, so that any tokens from a multiple of 8 are a B operand of WGMMA with the 128-byte swizzle.
// WGMMA takes K in its natural order, whereas lane t of a weight tile holds columns 16t to 16t + 15. So the columns are
// permuted to match: a tile's 16-byte piece p has the p-th pair of each t.
__device__ __forceinline__ int64_t wgmma_offset(int tokens, int token, unsigned column) {
  const int piece = column % 16 / 2 ^ token % 8;
  return (int64_t(column / kColumnTile) * tokens + token) * kColumnTile +
         (piece * 8 + column / 16 % 4 * 2 + column % 2);
}

// Eight lanes hold a tile's inputs in order, lane 2t + h having half h of t's. Each gets piece 4h + t in return.
template <class Values>
__device__ __forceinline__ Values as_wgmma_piece(Values values) {
#pragma unroll
  for (int bit = 1; bit <= 2; bit *= 2) {  // transposes 4 lanes by 4 pairs
    const bool upper = threadIdx.x & 2 * bit;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (i & bit) continue;
      auto &low = values.pair[i], &high = values.pair[i + bit];
      const unsigned kept = bits_as<unsigned>(upper ? high : low);
      const unsigned got = __shfl_xor_sync(~0u, bits_as<unsigned>(upper ? low : high), 2 * bit);
      low = bits_as<Pair>(upper ? got : kept), high = bits_as<Pair>(upper ? kept : got);
    }
  }
  return values;
}

// Where that piece goes, for the lane that held the inputs from `column` on.
__device__ __forceinline__ int64_t wgmma_piece_offset(int tokens, int token, unsigned column) {
  return wgmma_offset(tokens, token, column / kColumnTile * kColumnTile + column / 8 % 2 * 8 + column / 16 % 4 * 2);
}

// `x` is the prepared input, [tokens, weight.columns].
// Up to kGemvTokens tokens. With a null `x`, each block prepares the input itself.
void gemv(const Linear& op, const Real* x);
// Hopper's GEMV, which exists only with kWgmma. `x` is unused if gemv_tma_fuses_norm().
bool gemv_tma_supports(const Linear& op);
bool gemv_tma_fuses_norm(const Linear& op);
void gemv_tma(const Linear& op, const Grouped& x);
// Any number of tokens. With kWgmma, `x` is in Order::kWgmma.
void gemm(const Linear& op, const Real* x, Scratch scratch);
// Hopper's GEMM for many tokens and a quantized matrix, which exists only with kWgmma. `x` is in Order::kWgmma.
bool gemm_tma_supports(const Linear& op);
void gemm_tma(const Linear& op, const Real* x, Scratch scratch);
// Hopper's GEMM with 8-bit activations. It is weak, since a library has it only if its matrices have INT8 copies.
__attribute__((weak)) void linear_w8a8(const Linear& op, Scratch scratch);
// Adds up split-K partial sums, [splits, tokens, weight.rows], and applies the epilogue.
void split_k_reduce(const Linear& op, const float* sums, int splits);

// The block norms a token's input if `op` says so, and calls `use` with two readers of the result: of one column as a
// float, and of an Eight from a column on. `gamma` is from first_gamma().
template <class Index, class Use>
__device__ __forceinline__ void with_input(const Linear& op, Index token, const Floats& gamma, const Use& use) {
  if (op.norm.weight) {
    const RowNorm row(static_cast<const float*>(op.x) + int64_t(token) * op.width, op.width, op.norm, gamma);
    use([&](int j) { return row.one(j); }, [&](int j) { return narrowed(row.eight(j)); });
  } else {
    const Real* row = static_cast<const Real*>(op.x) + int64_t(token) * op.width;
    use([&](int j) { return float(row[j]); }, [&](int j) { return load<Eight>(row + j); });
  }
}

// The block norms, permutes and pads one token's input into `all` tokens' array. `gamma` is from first_gamma().
// For Order::kWgmma without a norm, gridDim.y blocks may share the token.
template <Order Into = Order::kRows>
__device__ __forceinline__ void prepare_input(const Linear& op, int token, const Floats& gamma, Real* all) {
  Real* const out = all + int64_t(token) * (Into == Order::kRows     ? op.weight.columns
                                            : Into == Order::kGroups ? kGroup
                                                                     : 0);
  const auto place = [&](int j) {
    if constexpr (Into == Order::kWgmma)
      return wgmma_offset(op.tokens, token, j);
    else
      return Into == Order::kGroups ? j / kGroup * kGroup * op.tokens + j % kGroup : j;
  };
  const auto fill = [&](auto one, auto eight) {
    const int columns = op.weight.columns;
    const int thread = threadIdx.x + (Into == Order::kWgmma ? blockIdx.y * blockDim.x : 0);
    const int threads = blockDim.x * (Into == Order::kWgmma ? gridDim.y : 1);
    if (op.permutation) {
      for (int j = thread; j < columns; j += threads) out[place(j)] = Real(one(op.permutation[j]));
    } else if constexpr (Into == Order::kWgmma) {
      const int lane = threadIdx.x % 32;
#pragma unroll 2
      for (int j = 8 * thread; j - 8 * lane < columns; j += 8 * threads) {  // whole warps, for the shuffles
        const Eight values = as_wgmma_piece(j < op.width ? eight(j) : narrowed(Floats{}));
        if (j < columns) store(out + wgmma_piece_offset(op.tokens, token, j), values);
      }
    } else {
#pragma unroll 2
      for (int j = 8 * thread; j < columns; j += 8 * threads)
        store(out + place(j), j < op.width ? eight(j) : narrowed(Floats{}));
    }
  };
  with_input(op, token, gamma, fill);
}

// The matrix row of an output. If gated, that is the gate's row, and the up projection's is kBandRows further.
__device__ __forceinline__ int row_of(const Linear& op, int output) {
  return op.gated ? output / kBandRows * kStripRows + output % kBandRows : output;
}

// Applies the activation to N values. Its branches are outside the loops, so that the values' latencies overlap.
template <int N>
__device__ __forceinline__ void activate(Activation activation, float* values) {
  if (activation == kGelu) {
#pragma unroll
    for (int i = 0; i < N; ++i) values[i] *= 0.5f * (1 + erff(0.70710678f * values[i]));
  } else if (activation == kRelu2) {
#pragma unroll
    for (int i = 0; i < N; ++i) values[i] = values[i] < 0 ? 0.f : values[i] * values[i];
  } else if (activation != kIdentity) {  // both are x * sigmoid(something)
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const float x = values[i], inner = activation == kSilu ? x : 1.5957691216f * x * (1 + 0.044715f * x * x);
      values[i] = __fdividef(x, 1 + __expf(-inner));
    }
  }
}

__device__ __forceinline__ const Real* added_at(const Linear& op, int token, int row) {
  return static_cast<const Real*>(op.added) + int64_t(token) * op.weight.rows + row;
}

// The epilogue without the residual. If gated, `value` is the gate's sum and `other` the up projection's.
__device__ __forceinline__ float activated(const Linear& op, int token, int row, float value, float other) {
  if (op.added) {
    const Real* added = added_at(op, token, row);
    value += float(added[0]), other += float(added[op.gated * kBandRows]);
  }
  if (op.bias) {
    value += op.bias[row];
    if (op.gated) other += op.bias[row + kBandRows];
  }
  activate<1>(op.activation, &value);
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
__device__ __forceinline__ void epilogue_eight(const Linear& op, int token, int output, Floats value, Floats other) {
  const int64_t at = int64_t(token) * op.outputs + output;
  Floats out = op.residual ? load<Floats>(op.residual + at) : Floats{};
  if (op.bias) {
    const float* bias = op.bias + row_of(op, output);
    const Floats first = load<Floats>(bias), second = load<Floats>(bias + op.gated * kBandRows);
#pragma unroll
    for (int i = 0; i < 8; ++i) value.at[i] += first.at[i], other.at[i] += second.at[i];
  }
  if (op.added) {
    const Real* added = added_at(op, token, row_of(op, output));
    const Floats first = load_floats(added), second = load_floats(added + op.gated * kBandRows);
#pragma unroll
    for (int i = 0; i < 8; ++i) value.at[i] += first.at[i], other.at[i] += second.at[i];
  }
  activate<8>(op.activation, value.at);
#pragma unroll
  for (int i = 0; i < 8; ++i) out.at[i] += op.gated ? value.at[i] * other.at[i] : value.at[i];
  if (op.float_out) {
    store(static_cast<float*>(op.out) + at, out);
  } else if (in_wgmma_order(op, op.private_out)) {
#pragma unroll
    for (int i = 0; i < 8; i += 2) {
      Real* const to = static_cast<Real*>(op.out) + wgmma_offset(op.tokens, token, output + i);
      *reinterpret_cast<Pair*>(to) = pair_of(out.at[i], out.at[i + 1]);
    }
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
