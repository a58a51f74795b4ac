// The epilogues of the INT8 GEMM. No WGMMA runs meanwhile, so the common cases have paths of their own. Stores of less
// than a cache line are slow, so a warp's results pass through a buffer in shared memory, 128 bytes to a token.
#pragma once

#include "w8a8_scheduler.cuh"

namespace llmc {

constexpr int kWarpTokens = 16, kStripGroups = kStripRows / 8;
constexpr int kFloatPitch = 128 + 32, kRealPitch = 128 + 16;  // a token's bytes in the buffer, padded for the banks
constexpr int kWarpBufferBytes = kWarpTokens * kFloatPitch;

// Lane (g, t) has rows 8i + 2t and 8i + 2t + 1 of token g in group i, and then of token g + 8.
struct StripSums {
  float group[kStripGroups][4];
};

// A warp's 16 tokens of a tile. Sums are scaled a strip at a time, since the registers would not hold them all twice.
template <int Strips>
struct WarpTile {
  int acc[Strips * kStripGroups][4];
  float token_scales[2];
  int first_token, first_row;
  unsigned buffer;  // the scales of the tile's rows follow it

  // `bias` may be null.
  __device__ __forceinline__ StripSums scaled(const Linear& op, int strip, const float* bias) const {
    const int row = strip * kStripRows + threadIdx.x % 4 * 2;
    StripSums out;
#pragma unroll
    for (int i = 0; i < kStripGroups; ++i) {
      const float2 scales = in_shared<float2>(buffer + kWarpBufferBytes + (row + 8 * i) * sizeof(float));
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        out.group[i][j] = acc[strip * kStripGroups + i][j] * token_scales[j / 2] * (j % 2 ? scales.y : scales.x);
      }
    }
    if (bias && first_row + strip * kStripRows < op.weight.rows) {
#pragma unroll
      for (int i = 0; i < 4 * kStripGroups; ++i) out.group[i / 4][i % 4] += bias[first_row + row + i / 4 * 8 + i % 2];
    }
    return out;
  }

  __device__ __forceinline__ void put_floats(const StripSums& sums) const {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int i = 0; i < 2 * kStripGroups; ++i) {
      const float* two = sums.group[i / 2] + i % 2 * 2;
      in_shared<float2>(buffer + (lane / 4 + i % 2 * 8) * kFloatPitch + i / 2 * 32 + lane % 4 * 8) = {two[0], two[1]};
    }
  }

  // Rounds two groups into the buffer, as the `band`-th 16 outputs there.
  __device__ __forceinline__ void put_reals(const float (*groups)[4], int band) const {
    const int lane = threadIdx.x % 32;
    const auto pair = [&](int j) {
      return bits_as<unsigned>(pair_of(groups[j / 2][j % 2 * 2], groups[j / 2][j % 2 * 2 + 1]));
    };
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1,%2,%3,%4};"
                 :
                 : "r"(buffer + lane % 16 * kRealPitch + band * 32 + lane / 16 * 16), "r"(pair(0)), "r"(pair(1)),
                   "r"(pair(2)), "r"(pair(3))
                 : "memory");
  }

  // Writes so many outputs from the buffer.
  __device__ __forceinline__ void store_reals(const Linear& op, int first_output, int count) const {
    const int lane = threadIdx.x % 32, token = first_token + lane / 8, output = first_output + lane % 8 * 8;
    const int tokens = lane % 8 * 8 < count && output < op.outputs ? op.tokens - token : 0;
    Real* const to = static_cast<Real*>(op.out) + int64_t(token) * op.outputs + output;
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kWarpTokens; i += 4) {
      const Eight eight = load<Eight>(&in_shared<Eight>(buffer + (lane / 8 + i) * kRealPitch + lane % 8 * 16));
      if (i < tokens) store(to + int64_t(i) * op.outputs, eight);
    }
    __syncwarp();
  }
};

// `out` and any `residual` are [op.tokens, width].
template <int Strips>
__device__ __forceinline__ void write_floats(const Linear& op, const WarpTile<Strips>& tile, const float* bias,
                                             const float* residual, float* out, int width) {
  constexpr int kAhead = std::min(Strips, 3);  // strips of the residual in flight
  const int lane = threadIdx.x % 32, token = tile.first_token + lane / 8, output = tile.first_row + lane % 8 * 4;
  const int tokens = op.tokens - token, outputs = width - output;
  const int64_t first = int64_t(token) * width + output;
  const auto within = [&](int strip, int i) { return 4 * i < tokens && strip * kStripRows < outputs; };
  const auto at = [&](int strip, int i) { return first + 4 * i * width + strip * kStripRows; };
  float4 residuals[kAhead][4] = {};
  const auto request = [&](int strip) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (residual && within(strip, i)) residuals[strip % kAhead][i] = load<float4>(residual + at(strip, i));
    }
  };
#pragma unroll
  for (int strip = 0; strip < kAhead; ++strip) request(strip);
#pragma unroll
  for (int strip = 0; strip < Strips; ++strip) {
    tile.put_floats(tile.scaled(op, strip, bias));
    __syncwarp();
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float4 sum = in_shared<float4>(tile.buffer + (lane / 8 + 4 * i) * kFloatPitch + lane % 8 * 16);
      const float4 old = residuals[strip % kAhead][i], both{sum.x + old.x, sum.y + old.y, sum.z + old.z, sum.w + old.w};
      if (within(strip, i)) store(out + at(strip, i), both);
    }
    __syncwarp();
    if (strip + kAhead < Strips) request(strip + kAhead);
  }
}

template <int Strips>
__device__ __forceinline__ void write_reals(const Linear& op, const WarpTile<Strips>& tile) {
#pragma unroll
  for (int strip = 0; strip < Strips; ++strip) {
    const StripSums sums = tile.scaled(op, strip, op.bias);
    tile.put_reals(sums.group, strip % 2 * 2), tile.put_reals(sums.group + 2, strip % 2 * 2 + 1);
    if (strip % 2 == 1 || strip + 1 == Strips) {
      tile.store_reals(op, tile.first_row + strip / 2 * 2 * kStripRows, (strip % 2 + 1) * kStripRows);
    }
  }
}

// SiLU and GELU's approximation are both x / 2 * (1 + tanh(x * (linear + cubic * x * x))). The hardware's tanh has 11
// bits, which is more than the sums have.
template <int Strips>
__device__ __forceinline__ void write_gated(const Linear& op, const WarpTile<Strips>& tile) {
  const float linear = op.activation == kSilu ? 0.5f : 0.7978845608f;
  const float cubic = op.activation == kSilu ? 0 : 0.044715f * linear;
#pragma unroll
  for (int strip = 0; strip < Strips; ++strip) {
    StripSums sums = tile.scaled(op, strip, nullptr);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      float &x = sums.group[i / 4][i % 4], tangent;
      asm("tanh.approx.f32 %0, %1;" : "=f"(tangent) : "f"(x * (linear + cubic * x * x)));
      x *= (0.5f + 0.5f * tangent) * sums.group[2 + i / 4][i % 4];
    }
    tile.put_reals(sums.group, strip % 4);
    if (strip % 4 == 3 || strip + 1 == Strips) {
      tile.store_reals(op, tile.first_row / 2 + strip / 4 * 4 * kBandRows, (strip % 4 + 1) * kBandRows);
    }
  }
}

template <int Strips>
__device__ __forceinline__ void write_any(const Linear& op, WarpTile<Strips>& tile) {
  const int lane = threadIdx.x % 32, shift = op.gated ? 1 : 2;  // 2^shift lanes to a token
  const int row = (lane & ((1 << shift) - 1)) * 8;
#pragma unroll 1
  for (int strip = 0; strip < Strips; ++strip) {
#pragma unroll
    for (int i = 0; i < Strips; ++i) {  // registers cannot be indexed at run time
      if (i != strip) continue;
      fence_operands(tile.acc);  // or all strips would be scaled before the loop, and spilled
      tile.put_floats(tile.scaled(op, i, nullptr));
    }
    __syncwarp();
    const int output = ((tile.first_row + strip * kStripRows) >> op.gated) + row;
#pragma unroll 1
    for (int i = lane >> shift; i < min(kWarpTokens, op.tokens - tile.first_token); i += 32 >> shift) {
      const float* sums = &in_shared<float>(tile.buffer + i * kFloatPitch);
      if (output >= op.outputs) break;
      epilogue_eight(op, tile.first_token + i, output, load<Floats>(sums + row),
                     load<Floats>(sums + (row | kBandRows)));
    }
    __syncwarp();
  }
}

// With split-K it only stores the sums, into `partial`, this split's [tokens, weight.rows].
template <int Strips>
__device__ __forceinline__ void write_tile(const Linear& op, WarpTile<Strips>& tile, float* partial) {
  const bool plain = !op.added && !op.gated && op.activation == kIdentity;
  if (partial || (plain && op.float_out)) {
    write_floats(op, tile, partial ? nullptr : op.bias, partial ? nullptr : op.residual,
                 partial ? partial : static_cast<float*>(op.out), partial ? op.weight.rows : op.outputs);
  } else if (plain) {
    write_reals(op, tile);
  } else if (op.gated && !op.added && !op.bias && (op.activation == kSilu || op.activation == kGeluTanh)) {
    write_gated(op, tile);
  } else {
    write_any(op, tile);
  }
}

}  // namespace llmc
