// How the INT8 GEMM shares its output tiles among the SMs. They work in clusters of two, whose tiles have either the
// same weights or the same tokens.
#pragma once

#include <algorithm>

#include "gemm.cuh"
#include "w8a8.cuh"

namespace llmc {

constexpr int kTileTokens = 128, kMaxTileRows = 256;  // a tile's rows are any number of strips up to that
constexpr int kClusterBlocks = 2;

// What a block computes between two epilogues. It has no tokens or no rows if only its partner has a tile.
struct Int8Work {
  int first_token, tokens, first_row, rows;
  int split, begin, end;  // of split-K, and its column tiles
};

// Tokens vary fastest among the works, so a weight comes from DRAM once.
struct Int8Scheduler {
  int tokens, rows, column_tiles;
  int tile_rows, splits;
  bool same_weights;
  int token_steps, row_steps;  // how many clusters' tiles cover the tokens and the rows

  Int8Scheduler(int tokens, const Int8Rows& weights, int tile_rows, int splits, bool same_weights)
      : tokens(tokens),
        rows(weights.rows),
        column_tiles(weights.column_tiles),
        tile_rows(tile_rows),
        splits(splits),
        same_weights(same_weights),
        token_steps(ceil_div(tokens, kTileTokens << same_weights)),
        row_steps(ceil_div(rows, tile_rows << !same_weights)) {}

  __host__ __device__ int works() const { return token_steps * row_steps * splits; }
  int clusters() const { return std::min(works(), sm_count / kClusterBlocks); }
  int64_t split_sums() const { return splits > 1 ? int64_t(splits) * tokens * rows : 0; }

  // In microseconds, less what every schedule takes. It is a fit to times on an H200, for 64 to 4,096 tokens and 1,024
  // to 25,600 columns, where its choice is on average 0.8% slower than the best.
  float estimated_time() const {
    const float waves = ceil_div(works(), clusters());
    const float stage = std::max(0.00261f * tile_rows, 0.159f + 0.00118f * tile_rows) * (same_weights ? 1 : 1.015f);
    const float reading = 2.8e-7f * rows * column_tiles * kInt8TileBytes, epilogue = 0.59f + 0.0056f * tile_rows;
    return std::max(waves * ceil_div(column_tiles, splits) * stage, reading) + waves * epilogue +
           (splits > 1 ? 0.4f + 2.35e-6f * split_sums() : 0);
  }

  static Int8Scheduler fastest(int tokens, const Int8Rows& weights) {
    Int8Scheduler best(tokens, weights, kMaxTileRows, 1, false);
    for (int tile_rows = kStripRows; tile_rows <= kMaxTileRows; tile_rows += kStripRows) {
      for (const bool same_weights : {false, true}) {
        for (int splits = 1; splits <= std::min(8, weights.column_tiles); ++splits) {
          const Int8Scheduler other(tokens, weights, tile_rows, splits, same_weights);
          if (other.split_sums() > kMaxSplitSums) break;
          if (other.estimated_time() < best.estimated_time()) best = other;
        }
      }
    }
    return best;
  }

  // For the block with this rank in its cluster.
  __device__ __forceinline__ Int8Work of(unsigned work, int rank) const {
    const unsigned token_step = work % token_steps, rest = work / token_steps;
    const unsigned split = rest / row_steps, row_step = rest % row_steps;
    const int first_token = kTileTokens * (same_weights ? 2 * token_step + rank : token_step);
    const int first_row = tile_rows * (same_weights ? row_step : 2 * row_step + rank);
    return {first_token,
            max(0, min(kTileTokens, tokens - first_token)),
            first_row,
            max(0, min(tile_rows, rows - first_row)),
            int(split),
            int(split * column_tiles / splits),
            int((split + 1) * column_tiles / splits)};
  }
};

}  // namespace llmc
