// A warp's own cp.async pipeline of weights, as the GEMVs have. No other warp waits for it.
#pragma once

#include "matrix.cuh"

namespace llmc {

// A stage holds one column tile of Bands neighbouring bands. There are as many as fit in WarpBytes.
//
// fill() and take() call refill(request) for each stage that falls free. If there is another tile to come, that calls
// request(loader) with an AsyncLoader that stands at it.
template <class Tile, int Bands, int WarpBytes>
struct WarpPipeline {
  static constexpr int kStageBytes = Bands * Tile::kSlotBytes;
  static constexpr int kStages = kStageBytes ? std::max(1, WarpBytes / kStageBytes) : 2;
  static constexpr int kBytes = kStages * kStageBytes;

  unsigned first_stage;
  int oldest = 0;  // in bytes from the first stage

  // The block's pipelines lie one after another from `shared` on.
  __device__ __forceinline__ WarpPipeline(const uint4* shared, int warp)
      : first_stage(shared_address(shared + (warp * kBytes / 16 + threadIdx.x % 32))) {}

  template <class Refill>
  __device__ __forceinline__ void fill(Refill refill) const {
#pragma unroll 1
    for (int stage = 0; stage < kStages; ++stage) refill_at(first_stage + stage * kStageBytes, refill);
  }

  // The oldest stage, which holds column tile `tile` of the bands from `band` on.
  template <class Refill>
  __device__ __forceinline__ void take(Tile (&tiles)[Bands], const Matrix& matrix, int band, int tile, Refill refill) {
    cp_async_wait<kStages - 1>();
    __syncwarp();
    const unsigned stage = first_stage + oldest;
#pragma unroll
    for (int i = 0; i < Bands; ++i) tiles[i] = Tile::take(matrix, band + i, tile, stage + i * Tile::kSlotBytes);
    __syncwarp();
    refill_at(stage, refill);
    oldest = oldest == kBytes - kStageBytes ? 0 : oldest + kStageBytes;
  }

 private:
  template <class Refill>
  static __device__ __forceinline__ void refill_at(unsigned stage, Refill refill) {
    refill([&](const typename Tile::AsyncLoader& loader) {
#pragma unroll
      for (int i = 0; i < Bands; ++i) loader.request(i, stage + i * Tile::kSlotBytes);
    });
    cp_async_commit();
  }
};

}  // namespace llmc
