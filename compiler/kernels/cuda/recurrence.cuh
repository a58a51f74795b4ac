// What the kernels of the recurrent layers share.
#pragma once

#include "numbers.cuh"
#include "states.h"

namespace llmc {

// In a step that has prompts, a sequence with more new tokens than this goes to the chunked kernels.
constexpr int kMostRecurrentTokens = 8;
void recurrence_chunked(const Recurrence& op, Scratch scratch);

__device__ __forceinline__ float sigmoid_of(float x) { return __fdividef(1, 1 + __expf(-x)); }
__device__ __forceinline__ float silu_of(float x) { return x * sigmoid_of(x); }

// Saturates, but keeps NaN.
__device__ __forceinline__ Real to_real(float x) { return Real(fabsf(x) > kLargest ? copysignf(kLargest, x) : x); }

__device__ __forceinline__ float projected_at(const Recurrence& op, int token, int column) {
  return float(static_cast<const Real*>(op.projected)[int64_t(token) * op.width + column]);
}

__device__ __forceinline__ void write_output(const Recurrence& op, int64_t index, float value) {
  if (op.norm.weight) {
    static_cast<Real*>(op.out)[index] = to_real(value);
  } else {
    static_cast<float*>(op.out)[index] = value;
  }
}

// The convolution's input on one of a head's channels, at a span's token `index`, which may be down to -kHistory.
__device__ __forceinline__ float conv_input(const Recurrence& op, const StateSpan& span, int head, int channel,
                                            int index) {
  if (index >= 0) return projected_at(op, span.first + index, channel_column(op, head, channel));
  if (span.source < 0) return 0;
  const float* history = head_state(op.states, span.source, head) + matrix_floats(op.states);
  return history[(kHistory + index) * head_channels(op.states) + channel];
}

// The convolution on one channel, token after token.
struct ConvWindow {
  float weight[kConvTaps], bias, history[kHistory];

  // The next token will be the span's token `index`.
  __device__ __forceinline__ void start(const Recurrence& op, const StateSpan& span, int head, int channel, int index) {
    const int column = channel_column(op, head, channel);
    bias = op.conv_bias ? op.conv_bias[column] : 0.f;
#pragma unroll
    for (int tap = 0; tap < kConvTaps; ++tap) weight[tap] = op.conv_weight[tap * conv_channels(op) + column];
#pragma unroll
    for (int row = 0; row < kHistory; ++row) history[row] = conv_input(op, span, head, channel, index - kHistory + row);
  }

  __device__ __forceinline__ float next(float input) {
    float sum = fmaf(input, weight[kHistory], bias);
#pragma unroll
    for (int row = 0; row < kHistory; ++row) {
      sum = fmaf(history[row], weight[row], sum);
      history[row] = row + 1 < kHistory ? history[(row + 1) % kHistory] : input;
    }
    return silu_of(sum);
  }
};

// A warp's strip of a head's matrix, as MMA accumulators of [16 values, 8 keys]: lane (g, t) has values g and g + 8,
// and keys 2t and 2t + 1 of each tile. In memory a strip is [tiles, lanes, 4], so a warp moves 512 bytes at a time.
template <int KeyDim>
struct Strip {
  static constexpr int kTiles = KeyDim / 8;
  float at[kTiles][4];

  static __device__ __forceinline__ float4* place(const States& states, int slot, int head, int strip) {
    return reinterpret_cast<float4*>(head_state(states, slot, head)) + strip * kTiles * 32 + threadIdx.x % 32;
  }

  // Slot -1 gives zeros.
  __device__ __forceinline__ void read(const States& states, int slot, int head, int strip) {
    const float4* from = place(states, max(slot, 0), head, strip);
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      const float4 x = slot < 0 ? float4{} : from[32 * tile];
      at[tile][0] = x.x, at[tile][1] = x.y, at[tile][2] = x.z, at[tile][3] = x.w;
    }
  }

  __device__ __forceinline__ void write(const States& states, int slot, int head, int strip) const {
    float4* to = place(states, slot, head, strip);
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) to[32 * tile] = {at[tile][0], at[tile][1], at[tile][2], at[tile][3]};
  }
};

// Calls body(std::integral_constant<int, key_dim>).
template <class Body>
void with_key_dim(int key_dim, Body body) {
  if (key_dim == 32) return body(std::integral_constant<int, 32>());
  if (key_dim == 64) return body(std::integral_constant<int, 64>());
  if (key_dim == 128) return body(std::integral_constant<int, 128>());
  throw std::runtime_error("the library has no recurrence for this key size");
}

}  // namespace llmc
