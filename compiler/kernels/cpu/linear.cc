// Shares a GEMM out among the threads, and finishes its outputs.
#include "linear.h"

#include <unordered_map>

#include "lora.h"
#include "norm.h"
#include "pool.h"
#include "vector_math.h"

namespace llmc {
namespace {

int strip_outputs(const Linear& op) { return op.gated ? kStripRows / 2 : kStripRows; }

// The matrix that came after this one the last time. A wrong guess costs only bandwidth.
Bytes successor(const Matrix& weight) {
  static std::unordered_map<const char*, Bytes> successors;
  static Bytes* latest = nullptr;
  if (latest) *latest = {weight.data, weight.rows / kStripRows * weight.strip_bytes()};
  latest = &successors[weight.data];
  return *latest;
}

// Fetches the lines that finish() will use; they are far apart, so the processor would not.
void prefetch_outputs(const Linear& op, int strip, int first_token, int tokens) {
  for (int t = 0; t < tokens; ++t) {
    const int64_t start = int64_t(first_token + t) * op.outputs + strip * strip_outputs(op);
    for (int i = 0; i < strip_outputs(op); i += kCacheLine / sizeof(float)) {
      __builtin_prefetch(static_cast<float*>(op.out) + start + i, 1);
      if (op.residual) __builtin_prefetch(op.residual + start + i);
    }
  }
}

void finish(const Linear& op, int strip, int first_token, int tokens, const float (*sums)[kStripRows]) {
  const int first = strip * strip_outputs(op), count = smaller(strip_outputs(op), op.outputs - first);
  const float* bias = op.bias ? op.bias + strip * kStripRows : nullptr;
  for (int t = 0; t < tokens; ++t) {
    const float* added = static_cast<const float*>(op.added);
    if (added) added += int64_t(first_token + t) * op.weight.rows + strip * kStripRows;
    const auto biased = [&](int row) {
      const Floats sum = bias ? load(sums[t] + row) + load(bias + row) : load(sums[t] + row);
      return added ? sum + load(added + row) : sum;
    };
    const int64_t start = int64_t(first_token + t) * op.outputs + first;
    for (int i = 0; i < count; i += kLanes) {
      Floats value = activate(biased(i), op.activation);
      if (op.gated) value *= biased(i + kStripRows / 2);
      if (op.residual) value += load_first(op.residual + start + i, count - i);
      store_first(static_cast<float*>(op.out) + start + i, value, count - i);
    }
  }
}

}  // namespace

void linear(const Linear& op, Scratch scratch) {
  if (op.width > kMaxWidth) throw std::runtime_error("a matrix is too wide for the CPU kernels");
  if (op.tokens == 0 || op.outputs == 0) return;
  if (op.lora.slots) {
    const Linear rest = with_lora_term(op, scratch);
    return linear(rest, scratch);
  }
  const Matrix& weight = op.weight;
  const Multiplier multiplier = multiplier_for(weight);
  const int blocks = weight.columns / kColumnTile, block_bytes = input_block_bytes(weight);
  const int64_t token_bytes = int64_t(blocks) * block_bytes, strip_bytes = weight.strip_bytes();
  char* inputs = scratch.take<char>(op.tokens * token_bytes);

  const Split tiles(op.tokens, multiplier.tile_tokens);
  parallel_for(op.tokens, ceil_div(kSerialColumns, weight.columns), [&](int token) {
    const int tile = tiles.part_of(token), first = tiles.start(tile);
    const float* row = static_cast<const float*>(op.x) + int64_t(token) * op.width;
    if (op.norm.weight) {
      float* normed = static_cast<float*>(__builtin_alloca(op.width * sizeof(float)));
      normalize_row(row, op.width, op.norm, normed);
      row = normed;
    }
    char* first_block = inputs + first * token_bytes + (token - first) * block_bytes;
    encode_input(row, op.width, op.permutation, weight, first_block, tiles.size(tile));
  });

  const Split panels(tiles.parts, panel_tiles(token_bytes, multiplier));
  const int strips = ceil_div(op.outputs, strip_outputs(op));
  fetch_when_idle(successor(weight));
  parallel_runs(panels.parts * strips, [&](int item, int end, int expected_end) {
    alignas(kCacheLine) float sums[kMaxTileTokens][kStripRows];
    for (int panel = item / strips, strip = item % strips; item < end; ++item, ++strip) {
      if (strip == strips) ++panel, strip = 0;
      const Itinerary itinerary{weight.data + smaller(strip + expected_end - item, strips) * strip_bytes};
      for (int pass = 0, passes = panels.size(panel); pass < passes; ++pass) {
        const int tile = panels.start(panel) + pass, first = tiles.start(tile), tokens = tiles.size(tile);
        prefetch_outputs(op, strip, first, tokens);
        multiplier.multiply({weight.data + strip * strip_bytes, inputs + first * token_bytes, blocks, tokens, pass,
                             passes, itinerary, uint32_t(strip) * blocks, sums});
        finish(op, strip, first, tokens, sums);
      }
    }
  });
}

}  // namespace llmc
