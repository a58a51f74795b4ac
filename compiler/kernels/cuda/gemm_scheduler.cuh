// How the persistent GEMM shares its output tiles among the SMs.
#pragma once

#include <algorithm>

#include "gemm.cuh"

namespace llmc {

constexpr int kScheduledStrips = 8, kScheduledRows = kScheduledStrips * kStripRows;  // of an output tile
constexpr int kMinTileTokens = 32, kMaxTileTokens = 128;  // and each multiple of the least between them

// What a block computes between two epilogues.
struct Work {
  int first_token, first_strip;
  int begin, end;  // column tiles; equal if the block has no more to do
};

// A block lists its works in shared memory as it starts, since working one out would hold up the WGMMAs.
constexpr int kMaxWorks = 256;  // with the empty one that ends the list
struct alignas(8) ListedWork {
  unsigned short token_tile, row_tile, begin, end;

  __device__ __forceinline__ Work of(int tile_tokens) const {
    return {token_tile * tile_tokens, row_tile * kScheduledStrips, begin, end};
  }
};

enum class Sharing {
  kWholeTiles,  // block b takes tiles b, b + blocks, and so on
  kSplitK,      // a block takes one part of one tile, and a second kernel adds the parts up
  // The last wave would be partly idle. So it and one full wave go first, and each block takes an equal run of their
  // column tiles. The block that has a tile's end adds the sums of those that have the rest.
  kStreamK,
};

// Tokens vary fastest among the tiles, so a weight comes from DRAM once.
struct TileScheduler {
  int tile_tokens, token_tiles, tiles, column_tiles;
  int blocks, splits = 1, streamed_tiles = 0;

  TileScheduler(const Linear& op, int tile_tokens, Sharing sharing)
      : tile_tokens(tile_tokens),
        token_tiles(ceil_div(op.tokens, tile_tokens)),
        tiles(token_tiles * ceil_div(op.weight.rows, kScheduledRows)),
        column_tiles(op.weight.columns / kColumnTile),
        blocks(std::min(tiles, sm_count)) {
    const int most_parts = std::min(
        {sm_count, kMaxSplitSums / (tile_tokens * kScheduledRows), tiles * std::max(1, column_tiles / kMinSplitTiles)});
    if (sharing == Sharing::kSplitK && most_parts > tiles) splits = most_parts / tiles, blocks = splits * tiles;
    if (sharing == Sharing::kStreamK) {
      blocks = most_parts;
      streamed_tiles = std::min(tiles, blocks + tiles % blocks);
    }
  }

  // In microseconds, less what every schedule takes. It is a fit to times with 4-bit weights. On an H200, for 96 to
  // 2,048 tokens and hidden sizes from 960 to 4,096, its choice is on average 0.5% slower than the best.
  float estimated_time() const {
    const float waves = ceil_div(tiles, blocks), tiles_each = streamed_tiles ? float(tiles) / blocks : waves / splits;
    float time = tiles_each * column_tiles * (0.33f + 0.0032f * tile_tokens) + waves * 0.043f * tile_tokens;
    if (splits > 1) time += 2.5f + 0.0004f * blocks * tile_tokens;
    if (streamed_tiles) time += 1.4f + 0.018f * tile_tokens * ceil_div(blocks, tiles);
    return time;
  }

  // Stream-K adds a work at most.
  bool can_be_listed() const { return ceil_div(tiles, blocks) + 1 < kMaxWorks; }

  static TileScheduler fastest(const Linear& op) {
    TileScheduler best(op, kMaxTileTokens, Sharing::kWholeTiles);
    for (int tokens = kMinTileTokens; tokens <= kMaxTileTokens; tokens += kMinTileTokens) {
      for (const Sharing sharing : {Sharing::kWholeTiles, Sharing::kSplitK, Sharing::kStreamK}) {
        const TileScheduler other(op, tokens, sharing);
        if (other.can_be_listed() && other.estimated_time() < best.estimated_time()) best = other;
      }
    }
    return best;
  }

  // Where a block's run starts, counting through the column tiles of all streamed tiles. A start near a tile's border
  // moves there, since a short part would not pay for its sums.
  __device__ __forceinline__ unsigned run_start(unsigned block) const {
    constexpr unsigned kNear = kMinSplitTiles / 2 - 1;
    const unsigned start = block * streamed_tiles * column_tiles / blocks;
    const unsigned border = (start + kNear) / column_tiles * column_tiles;
    return border + kNear >= start && column_tiles >= kMinSplitTiles ? border : start;
  }

  // This block's works. Those of its run come last tile first: so the sums that it owes to a later block are ready
  // early, and it waits only for earlier blocks, which have certainly been started.
  __device__ __forceinline__ ListedWork operator[](int index) const {
    unsigned tile, begin = 0, end = column_tiles;
    if (splits > 1) {
      const unsigned split = blockIdx.x / tiles;
      tile = index ? tiles : blockIdx.x - split * tiles;
      begin = split * column_tiles / splits, end = (split + 1) * column_tiles / splits;
    } else {
      const unsigned first = run_start(blockIdx.x), last = run_start(blockIdx.x + 1);
      const int end_tile = (last + column_tiles - 1) / column_tiles, count = end_tile - first / column_tiles;
      if (index < count) {
        tile = end_tile - 1 - index;
        begin = max(first, tile * column_tiles) - tile * column_tiles, end = min(end, last - tile * column_tiles);
      } else {
        tile = streamed_tiles + (index - count) * blocks + blockIdx.x;
      }
    }
    if (tile >= tiles) return {};
    const unsigned row_tile = tile / token_tiles;
    using Short = unsigned short;
    return {Short(tile - row_tile * token_tiles), Short(row_tile), Short(begin), Short(end)};
  }
};

}  // namespace llmc
