// Unquantized weights times float inputs. A block's columns are summed left to right, and then the blocks are, which
// loses less than one long sum would.
#include <utility>

#include "linear.h"

namespace llmc {
namespace {

template <int kTokens>
void multiply_floats(const GemmTile& tile) {
  constexpr BlockLayout layout;
  constexpr int kVectors = float_tile_vectors(kTokens), kRows = kVectors * kLanes;
  constexpr int kUsedBytes = kRows * kStoredBytes;  // of each column, in one pass
  constexpr int kColumns = ceil_div(kCacheLine, kUsedBytes), kLines = ceil_div(kUsedBytes, kCacheLine);
  // Several passes each fetch a part of the next strip, so that memory is busy during all of them.
  const int64_t strip_bytes = int64_t(tile.blocks) * layout.bytes(), passes = tile.passes;
  const char* cursor = tile.strip + (passes == 1 ? kPrefetchBytes : strip_bytes + strip_bytes * tile.pass / passes);
  const int64_t ahead_step = ceil_div(kCacheLine, passes);
  const auto all_sums = tile.sums;
  memset(all_sums, 0, kTokens * sizeof *all_sums);
  for (int first_row = 0; first_row < kStripRows; first_row += kRows) {
    const char* block = tile.strip + layout.value(first_row, 0);
    const FloatBlock* inputs = static_cast<const FloatBlock*>(tile.inputs);
    for (int left = tile.blocks; left; --left, block += layout.bytes(), inputs += kTokens) {
      const char* ahead = tile.itinerary.follow(cursor, cursor);
      cursor += kColumnTile / kColumns * kLines * ahead_step;
      Floats totals[kTokens][kVectors] = {};
      for (int first = 0; first < kColumnTile; first += kColumns) {
        LLMC_UNROLL for (int line = 0; line < kLines; ++line, ahead += ahead_step) __builtin_prefetch(ahead, 0, 2);
        LLMC_UNROLL for (int i = 0; i < kColumns; ++i) {
          Floats weights[kVectors];
          LLMC_UNROLL for (int v = 0; v < kVectors; ++v) {
            weights[v] = load_stored(block + layout.value(v * kLanes, first + i));
          }
          LLMC_UNROLL for (int t = 0; t < kTokens; ++t) {
            const Floats x = splat(inputs[t].values[first + i]);
            LLMC_UNROLL for (int v = 0; v < kVectors; ++v) totals[t][v] = fma(weights[v], x, totals[t][v]);
          }
        }
      }
      LLMC_UNROLL for (int t = 0; t < kTokens; ++t) {
        float* sums = all_sums[t] + first_row;
        LLMC_UNROLL for (int v = 0; v < kVectors; ++v) store(sums + v * kLanes, load(sums + v * kLanes) + totals[t][v]);
      }
    }
  }
}

template <int... kIndex>
void multiply_tile(const GemmTile& tile, std::integer_sequence<int, kIndex...>) {
  static constexpr void (*by_tokens[])(const GemmTile&) = {multiply_floats<kIndex + 1>...};
  by_tokens[tile.tokens - 1](tile);
}

}  // namespace

Multiplier float_multiplier() {
  return {kFloatTileTokens,
          [](const GemmTile& tile) { multiply_tile(tile, std::make_integer_sequence<int, kFloatTileTokens>()); }};
}

}  // namespace llmc
