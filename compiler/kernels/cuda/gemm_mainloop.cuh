// The main loop of the GEMM in gemm.cu and of the experts' grouped GEMM. Each of a block's four warps has a strip of 32
// rows, and they share the inputs. Weights and inputs come through a multistage cp.async pipeline.
#pragma once

#include <algorithm>

#include "gemm.cuh"

namespace llmc {

constexpr int kGemmWarps = 4, kGemmThreads = 32 * kGemmWarps, kGemmRows = kGemmWarps * kStripRows;
// A token's stride in a stage. Bank conflicts are avoided by padding, or by WGMMA's swizzle.
constexpr int kStagedRow = kColumnTile + (kWgmma ? 0 : 16 / sizeof(Real));
constexpr int kStageAlignment = kWgmma ? kSwizzleAlignment : 16;
// A thread copies one 16-byte piece of every kPassTokens-th token's tile.
constexpr int kPiece = 16 / sizeof(Real), kPieces = kColumnTile / kPiece, kPassTokens = kGemmThreads / kPieces;

// A stage holds one column tile: the inputs of 8 * Groups tokens, and then each warp's two tiles of weights.
template <class Tile, int Groups, int BlocksPerSm>
struct GemmLayout {
  // For the stages of all blocks on an SM. Without cp.async, more than the least two gain nothing.
  static constexpr int kPipelineBytes = LLMC_SM >= 80 ? std::min(204 << 10, kSharedPerSm - (4 << 10)) : 0;
  static constexpr int kBlocksPerSm = BlocksPerSm;
  static constexpr int kInputBytes = 8 * Groups * kStagedRow * sizeof(Real);
  static constexpr int kStageBytes = round_up(kInputBytes + 2 * kGemmWarps * Tile::kSlotBytes, kStageAlignment);
  static constexpr int kStages = std::clamp(kPipelineBytes / BlocksPerSm / kStageBytes, 2, 8);
};

// Accumulates column tiles `begin` to `end` of the strip that starts at `band`. It calls pdl_wait() once the first
// weights are on their way, and ends with a barrier, after which the stages are free.
//
// request_inputs(to) starts the copies of this thread's pieces of the next column tile. `to` is the address for its
// first token's, and its further tokens' are kPassTokens * kStagedRow elements apart.
template <class Tile, class Layout, int Groups, class RequestInputs>
__device__ __forceinline__ void gemm_mainloop(float (&acc)[2][Groups][4], const Matrix& matrix, int band, int begin,
                                              int end, char* stages, RequestInputs request_inputs) {
  constexpr int kStages = Layout::kStages;
  const int lane = threadIdx.x % 32;
  typename Tile::AsyncLoader loader(matrix, band, begin);
  const unsigned own_slots =
      shared_address(stages + Layout::kInputBytes + threadIdx.x / 32 * 2 * Tile::kSlotBytes + 16 * lane);
  const auto request_weights = [&](int stage_at) {
    loader.request(0, own_slots + stage_at);
    loader.request(1, own_slots + stage_at + Tile::kSlotBytes);
    loader.move(0, 1);
  };
  const int own_place = threadIdx.x / kPieces * kStagedRow + threadIdx.x % kPieces * kPiece;
  const unsigned first_stage = shared_address(stages), own_piece = first_stage + own_place * sizeof(Real);
#pragma unroll 1
  for (int i = 0; i < kStages - 1 && begin + i < end; ++i) request_weights(i * Layout::kStageBytes);
  pdl_wait();
#pragma unroll 1
  for (int i = 0; i < kStages - 1; ++i) {
    if (begin + i < end) request_inputs(own_piece + i * Layout::kStageBytes);
    cp_async_commit();
  }

  int current = 0, previous = (kStages - 1) * Layout::kStageBytes;
#pragma unroll 1
  for (int tile = begin; tile < end; ++tile) {
    cp_async_wait<kStages - 2>();
    if constexpr (kWgmma) fence_proxy_async();
    __syncthreads();  // this stage is there, and every warp is done with the previous one
    const Tile weights[2] = {Tile::take(matrix, band, tile, own_slots + current),
                             Tile::take(matrix, band + 1, tile, own_slots + current + Tile::kSlotBytes)};
    if (tile + kStages - 1 < end) request_weights(previous), request_inputs(own_piece + previous);
    cp_async_commit();
    if constexpr (kWgmma) {
      Pair a[2][4][4];
      issue_tile(acc[0], a[0], weights[0], first_stage + current);
      issue_tile(acc[1], a[1], weights[1], first_stage + current);  // dequantizes while the first band's WGMMAs run
      wgmma_wait<0>();
      fence_operands(acc);
    } else {
      const Real* inputs = reinterpret_cast<const Real*>(stages + current) + lane / 4 * kStagedRow + lane % 4 * 16;
      multiply(acc, weights,
               [&](int group, int half) { return load<Eight>(inputs + group * 8 * kStagedRow + half * 8); });
    }
    previous = current;
    current = current == (kStages - 1) * Layout::kStageBytes ? 0 : current + Layout::kStageBytes;
  }
  __syncthreads();
}

}  // namespace llmc
