// A matrix for each head, through the tile kernels of linear().
#include "linear.h"
#include "pool.h"

namespace llmc {

void head_linear(const HeadLinear& op, Scratch scratch) {
  const Matrix& weight = op.weight;
  const Multiplier multiplier = multiplier_for(weight);
  const int in_head = op.width / op.heads, rows = weight.rows / op.heads, out_head = rows + op.passed;
  const int blocks = weight.columns / kColumnTile, block_bytes = input_block_bytes(weight);
  const int64_t token_bytes = int64_t(blocks) * block_bytes, head_bytes = op.tokens * token_bytes;
  char* inputs = scratch.take<char>(op.heads * head_bytes);  // each head's are laid out as those of one linear()
  const auto output = [&](int token, int head) {
    return static_cast<float*>(op.out) + int64_t(token) * op.outputs + head * out_head;
  };

  const Split tiles(op.tokens, multiplier.tile_tokens);
  parallel_for(op.tokens * op.heads, ceil_div(kSerialColumns, weight.columns), [&](int item) {
    const int token = item / op.heads, head = item % op.heads, tile = tiles.part_of(token), first = tiles.start(tile);
    const float* x = static_cast<const float*>(op.x) + int64_t(item) * in_head;
    char* first_block = inputs + head * head_bytes + first * token_bytes + (token - first) * block_bytes;
    encode_input(x, in_head - op.passed, nullptr, weight, first_block, tiles.size(tile));
    memcpy(output(token, head) + rows, x + in_head - op.passed, op.passed * sizeof(float));
    if (op.appended && head == 0) {
      const float* from = static_cast<const float*>(op.appended) + int64_t(token) * op.appended_width;
      memcpy(output(token, op.heads), from, op.appended_width * sizeof(float));
    }
  });

  const Split panels(tiles.parts, panel_tiles(token_bytes, multiplier));
  const int strips = weight.rows / kStripRows, head_strips = rows / kStripRows;
  const int64_t strip_bytes = weight.strip_bytes();
  parallel_runs(panels.parts * strips, [&](int item, int end, int expected_end) {
    alignas(kCacheLine) float sums[kMaxTileTokens][kStripRows];
    for (; item < end; ++item) {
      const int panel = item / strips, strip = item % strips, head = strip / head_strips;
      const Itinerary itinerary{weight.data + smaller(strip + expected_end - item, strips) * strip_bytes};
      for (int pass = 0, passes = panels.size(panel); pass < passes; ++pass) {
        const int tile = panels.start(panel) + pass, first = tiles.start(tile), tokens = tiles.size(tile);
        multiplier.multiply({weight.data + strip * strip_bytes, inputs + head * head_bytes + first * token_bytes,
                             blocks, tokens, pass, passes, itinerary, uint32_t(strip) * blocks, sums});
        for (int t = 0; t < tokens; ++t) {
          memcpy(output(first + t, head) + strip % head_strips * kStripRows, sums[t], sizeof sums[t]);
        }
      }
    }
  });
}

}  // namespace llmc
