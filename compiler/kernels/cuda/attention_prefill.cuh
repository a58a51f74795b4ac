// How both prefill kernels divide a step into tiles of rows, one for each block and KV head.
#pragma once

#include <algorithm>

#include "attention_softmax.cuh"

namespace llmc::LLMC_STACK {

constexpr int kTileRows = !kWide ? 128 : kWgmma ? 64 : 32;

// At least as many as the step needs. Only the device knows the sequences' sizes. KV heads change fastest.
inline int prefill_blocks(const Attention& op) {
  const int rows = op.batch.tokens * (op.heads / op.kv_heads);
  return op.kv_heads * (rows / kTileRows + std::min(op.batch.sequences, rows / kDecodeRows));
}

struct PrefillTile {
  Sequence sequence;
  int first_row = -1;        // negative if the step has no such tile
  int first_page, end_page;  // the part of the sequence's page table that the rows see

  // Tiles are counted through all sequences, and backwards in each, so that the longest start first. The whole warp
  // searches, 32 sequences at a time.
  __device__ __forceinline__ PrefillTile(const Attention& op, int tile) {
    const int lane = threadIdx.x % 32, group = op.heads / op.kv_heads;
    for (int first = 0; first < op.batch.sequences; first += 32) {
      const int rows = first + lane < op.batch.sequences ? op.batch.sequence[first + lane].count * group : 0;
      const int end_tile = warp_prefix_sum(rows > kDecodeRows ? (rows + kTileRows - 1) / kTileRows : 0);
      if (const unsigned reached = __ballot_sync(~0u, tile < end_tile)) {
        const int owner = __ffs(reached) - 1;
        sequence = op.batch.sequence[first + owner];
        first_row = (__shfl_sync(~0u, end_tile, owner) - 1 - tile) * kTileRows;
        first_page = first_page_seen(op, sequence, Row(op, sequence, 0, first_row).token);
        end_page = end_page_of(op, kTileRows - 1);
        return;
      }
      tile -= __shfl_sync(~0u, end_tile, 31);
    }
  }

  // One past the last page that the tile's rows up to `row` see.
  __device__ __forceinline__ int end_page_of(const Attention& op, int row) const {
    return Mask(op, sequence, Row(op, sequence, 0, first_row + row).token).last / kPageTokens + 1;
  }
  __device__ __forceinline__ bool has_row(const Attention& op, int row) const {
    return first_row + row < sequence.count * (op.heads / op.kv_heads);
  }
  // Past the end, the last page is repeated. Masks hide it there.
  __device__ __forceinline__ int page_id(const Attention& op, int page) const {
    return op.batch.pages[sequence.first_page + min(page, end_page - 1)];
  }
};

}  // namespace llmc::LLMC_STACK
