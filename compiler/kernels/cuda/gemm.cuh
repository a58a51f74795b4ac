// What the two GEMM kernels share. In both, a warp has a strip of 32 rows, and its accumulators are
// [band][group of 8 tokens][4].
#pragma once

#include "linear.cuh"
#include "wgmma.cuh"

namespace llmc {

constexpr int kMaxSplitSums = 528 * 128 * 64;  // bounds the scratch memory for split-K, in floats
constexpr int kMinSplitTiles = 8;              // column tiles in a split

// Dequantizes one band's tile into `a`, and issues its WGMMAs as one group. `inputs` is a stage in Order::kWgmma.
template <class Tile, int Groups>
__device__ __forceinline__ void issue_tile(float (&acc)[Groups][4], Pair (&a)[4][4], const Tile& tile,
                                           unsigned inputs) {
  const Descriptor b = Descriptor::of<128>(inputs, 8 * kColumnTile * sizeof(Real));
#pragma unroll
  for (int step = 0; step < 4; ++step) tile.unpack(step, a[step]);
  fence_operands(a), fence_operands(acc);
  wgmma_fence();
#pragma unroll
  for (int step = 0; step < 4; ++step) wgmma<8 * Groups>(acc, a[step], b + 32 * step);
  wgmma_commit();
}

// The epilogue transposes through shared memory, so that a lane has eight neighbouring rows of a token.
using TransposedToken = float[kStripRows + 4];  // padded against bank conflicts

// Writes the accumulators of Count groups, from `first_group` on.
template <int Count, int Groups>
__device__ __forceinline__ void transpose(const float (&acc)[2][Groups][4], int first_group, TransposedToken* to) {
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int i = 0; i < 8 * Count; ++i) {
    to[i / 8 * 8 + lane % 4 * 2 + i % 2][i % 8 / 2 * 8 + lane / 4] = acc[i % 8 / 4][first_group + i / 8][i % 4];
  }
}

// A warp applies the epilogue to its strip, for the tokens from `first_token` on. With split-K it only stores the sums,
// into `partial`, this split's [tokens, weight.rows].
template <int Unroll>
__device__ __forceinline__ void write_strip(const Linear& op, int strip, int first_token, int tokens,
                                            const TransposedToken* transposed, float* partial) {
  const int lane = threadIdx.x % 32, shift = op.gated && !partial ? 1 : 2;  // 2^shift lanes to a token
  const int row = (lane & ((1 << shift) - 1)) * 8, output = (strip * 8 << shift) + row;
#pragma unroll Unroll
  for (int i = lane >> shift; i < min(tokens, op.tokens - first_token); i += 32 >> shift) {
    const Floats value = load<Floats>(&transposed[i][row]);
    if (partial) {
      store(partial + int64_t(first_token + i) * op.weight.rows + output, value);
    } else if (output < op.outputs) {
      epilogue_eight(op, first_token + i, output, value, load<Floats>(&transposed[i][row | kBandRows]));
    }
  }
}

}  // namespace llmc
