// Looks tokens up in a packed matrix, so that a tied model keeps one copy of it.
#include <algorithm>

#include "layout.h"
#include "pool.h"
#include "simd.h"

namespace llmc {
namespace {

// A weight before its scale.
float code_value(BlockLayout layout, const char* block, int row, int column, float zero) {
  if (layout.coding == kFp8) {
    const char lanes[kLanes] = {block[layout.value(row, column)]};
    return load_fp8(lanes)[0];
  }
  const auto part = [&](Plane plane) {
    const int quad = column / kQuad;
    return uint8_t(block[plane.offset(row, quad) + column % kQuad]) >> plane.shift(quad) & ((1 << plane.bits) - 1);
  };
  const int code = part(layout.low()) | (layout.high().bits ? part(layout.high()) << layout.low().bits : 0);
  static constexpr int8_t kNl4Values[] = {LLMC_NL4_VALUES}, kFp4Doubles[] = {LLMC_FP4_DOUBLES};
  return layout.coding == kNl4 ? kNl4Values[code] : layout.coding == kFp4 ? kFp4Doubles[code] * 0.5f : code - zero;
}

void unpack_row(BlockLayout layout, const char* block, int row, float (&out)[kColumnTile]) {
  if (layout.bits == 0) {
    Stored values[kColumnTile];
    for (int column = 0; column < kColumnTile; ++column)
      values[column] = load<Stored>(block + layout.value(row, column));
    for (int column = 0; column < kColumnTile; column += kLanes) store(out + column, load_stored(values + column));
    return;
  }
  for (int group = 0; group < layout.groups(); ++group) {
    const float scale = stored_to_float(block + layout.scale(row, group));
    const float zero = layout.zeros ? stored_to_float(block + layout.zero(row, group)) : 1 << (layout.bits - 1);
    for (int column = group * layout.group; column < (group + 1) * layout.group; ++column) {
      out[column] = code_value(layout, block, row, column, zero) * scale;
    }
  }
}

void embed_token(const Embed& op, int token) {
  const int id = op.ids[token] < 0 ? op.last_tokens[-1 - op.ids[token]] : op.ids[token];
  const int64_t row = int64_t(id) - op.first_id, start = int64_t(token) * op.width;
  float* out = op.out + start;
  if (op.replacements && id >= op.vocab) {
    std::copy_n(op.replacements + int64_t(id - op.vocab) * op.width, op.width, out);
  } else if (row >= 0 && row < op.id_count) {
    const BlockLayout layout = BlockLayout::of(op.table);
    const char* block = op.table.data + row / kStripRows * op.table.strip_bytes();
    for (int first = 0; first < op.width; first += kColumnTile, block += layout.bytes()) {
      float values[kColumnTile];
      unpack_row(layout, block, row % kStripRows, values);
      for (int i = 0; i < std::min(kColumnTile, op.width - first); ++i) out[first + i] = op.scale * values[i];
    }
  } else {
    std::fill_n(out, op.width, 0.f);
  }
  for (int i = 0; op.residual && i < op.width; ++i) out[i] += op.residual[start + i];
}

}  // namespace

void embed(const Embed& op) {
  parallel_for(op.tokens, [&](int token) { embed_token(op, token); });
}

}  // namespace llmc
