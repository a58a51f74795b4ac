// FP8 weights times float inputs. A group's columns are summed left to right; the sums are scaled, and added likewise.
#include <utility>

#include "linear.h"

namespace llmc {
namespace {

template <class Format, int kTokens>
void multiply_fp8(const GemmTile& tile) {
  constexpr BlockLayout layout{Format::kBits, false, Format::kCoding};
  constexpr int kVectors = float_tile_vectors(kTokens), kRows = kVectors * kLanes, kBytes = layout.bytes();
  constexpr int kColumns = 4, kTurns = kStripRows / kRows * kColumnTile / kColumns;  // prefetches, in a block
  constexpr int kLines = round_up(ceil_div(Prefetcher<kBytes>::kLines, kTurns), Prefetcher<kBytes>::kStreams);
  const auto all_sums = tile.sums;
  memset(all_sums, 0, kTokens * sizeof *all_sums);
  const FloatBlock* inputs = static_cast<const FloatBlock*>(tile.inputs);
  const char* block = tile.strip;
  for (int index = 0; index < tile.blocks; ++index, block += kBytes, inputs += kTokens) {
    Prefetcher<kBytes> ahead(block, tile.position + index, tile.itinerary);
    for (int first_row = 0; first_row < kStripRows; first_row += kRows) {
      for (int group = 0; group < kBlockGroups; ++group) {
        Floats totals[kTokens][kVectors] = {};
        for (int first = group * kGroup; first < (group + 1) * kGroup; first += kColumns) {
          ahead.fetch(0, kLines);
          LLMC_UNROLL for (int i = 0; i < kColumns; ++i) {
            Floats weights[kVectors];
            LLMC_UNROLL for (int v = 0; v < kVectors; ++v) {
              weights[v] = load_fp8(block + layout.value(first_row + v * kLanes, first + i));
            }
            LLMC_UNROLL for (int t = 0; t < kTokens; ++t) {
              const Floats x = splat(inputs[t].values[first + i]);
              LLMC_UNROLL for (int v = 0; v < kVectors; ++v) totals[t][v] = fma(weights[v], x, totals[t][v]);
            }
          }
        }
        LLMC_UNROLL for (int v = 0; v < kVectors; ++v) {
          const int row = first_row + v * kLanes;
          const Floats scales = load_stored(block + layout.scale(row, group));
          LLMC_UNROLL for (int t = 0; t < kTokens; ++t) {
            store(all_sums[t] + row, fma(totals[t][v], scales, load(all_sums[t] + row)));
          }
        }
      }
    }
  }
}

template <class Format, int... kIndex>
void multiply_tile(const GemmTile& tile, std::integer_sequence<int, kIndex...>) {
  static constexpr void (*by_tokens[])(const GemmTile&) = {multiply_fp8<Format, kIndex + 1>...};
  by_tokens[tile.tokens - 1](tile);
}

template <class Format>
void multiply(const GemmTile& tile) {
  multiply_tile<Format>(tile, std::make_integer_sequence<int, kFloatTileTokens>());
}

}  // namespace

Multiplier fp8_multiplier(const Matrix& weight) {
  Multiplier chosen{kFloatTileTokens};
  with_format(weight, [&](auto format) {
    if constexpr (format.kCoding == kFp8) chosen.multiply = multiply<decltype(format)>;
  });
  return chosen;
}

}  // namespace llmc
