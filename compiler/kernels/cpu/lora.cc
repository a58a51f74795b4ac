// LoRA's term of linear(), for any mix of adapters. A token's sums have the same order in any group.
#include "lora.h"

#include <algorithm>

#include "norm.h"
#include "pool.h"

namespace llmc {
namespace {

constexpr int kTileTokens = 4;
constexpr int kTileRanks = kLanes == 16 ? 4 : 2;
constexpr int kItemStrips = 8;

int token_count(const LoraGroup& group) {
  return std::find(group.tokens, group.tokens + kLoraTokens, -1) - group.tokens;
}

// Calls body(count as a type, first) for tiles that cover the group's tokens.
template <class Body>
void for_tiles(const LoraGroup& group, const Body& body) {
  const int count = token_count(group);
  int first = 0;
  for (; first + kTileTokens <= count; first += kTileTokens) body(std::integral_constant<int, kTileTokens>(), first);
  for (; first < count; ++first) body(std::integral_constant<int, 1>(), first);
}

// shrunk[token][rank] = x[token] . A[rank], for kTileRanks ranks.
template <int kTokens>
void shrink(const Linear& op, const LoraBlock& block, const int32_t* tokens, int first_rank, float* shrunk) {
  const Stored* a = reinterpret_cast<const Stored*>(block.a) + int64_t(first_rank) * block.columns;
  Floats sums[kTokens][kTileRanks] = {};
  for (int column = 0; column < op.width; column += kLanes) {
    Floats weights[kTileRanks];
    LLMC_UNROLL for (int r = 0; r < kTileRanks; ++r) weights[r] = load_stored(a + r * block.columns + column);
    LLMC_UNROLL for (int t = 0; t < kTokens; ++t) {
      const float* row = static_cast<const float*>(op.x) + int64_t(tokens[t]) * op.width;
      const Floats x = load_first(row + column, op.width - column);
      LLMC_UNROLL for (int r = 0; r < kTileRanks; ++r) sums[t][r] = fma(weights[r], x, sums[t][r]);
    }
  }
  LLMC_UNROLL for (int t = 0; t < kTokens; ++t) {
    float* out = shrunk + int64_t(tokens[t]) * block.ranks + first_rank;
    LLMC_UNROLL for (int r = 0; r < kTileRanks; ++r) out[r] = lane_sum(sums[t][r]);
  }
}

// term[token][row] = shrunk[token][the row's segment] . B[row], for kLanes rows. With kStraddles they have two
// segments.
template <int kTokens, bool kStraddles>
void expand(const Linear& op, const LoraBlock& block, const int32_t* tokens, int row, const float* shrunk,
            float* term) {
  const int rank = op.lora.rank, low = block.segment[row / kLoraRows] * rank;
  const int high = block.segment[row / kLoraRows + kStraddles] * rank;
  const Stored* b = reinterpret_cast<const Stored*>(block.b) + int64_t(row / kStripRows) * rank * kStripRows;
  Floats sums[kTokens] = {};
  for (int r = 0; r < rank; ++r) {
    const Floats weights = load_stored(b + r * kStripRows + row % kStripRows);
    LLMC_UNROLL for (int t = 0; t < kTokens; ++t) {
      const float* own = shrunk + int64_t(tokens[t]) * block.ranks + r;
      Floats x = splat(own[low]);
      if (kStraddles) x = lane_numbers() < kLoraRows ? x : splat(own[high]);
      sums[t] = fma(weights, x, sums[t]);
    }
  }
  LLMC_UNROLL for (int t = 0; t < kTokens; ++t) store(term + int64_t(tokens[t]) * op.weight.rows + row, sums[t]);
}

void expand_rows(const Linear& op, const LoraGroup& group, int first_row, const float* shrunk, float* term) {
  const int end = smaller(first_row + kItemStrips * kStripRows, op.weight.rows);
  if (group.slot < 0) {
    for (int i = 0, count = token_count(group); i < count; ++i) {
      std::fill_n(term + int64_t(group.tokens[i]) * op.weight.rows + first_row, end - first_row, 0.f);
    }
    return;
  }
  const LoraBlock block(op, group.slot);
  for_tiles(group, [&](auto count, int first) {
    for (int row = first_row; row < end; row += kLanes) {
      const bool straddles = block.segment[row / kLoraRows] != block.segment[(row + kLanes - 1) / kLoraRows];
      (straddles ? expand<count, true> : expand<count, false>)(op, block, group.tokens + first, row, shrunk, term);
    }
  });
}

}  // namespace

Linear with_lora_term(const Linear& op, Scratch& scratch) {
  Linear rest = op;
  rest.lora = {};
  const LoraGroup* const groups = op.lora.groups;
  const auto is_empty = [](const LoraGroup& group) { return group.tokens[0] < 0; };
  const int count = std::find_if(groups, groups + op.lora.group_count, is_empty) - groups;
  if (std::all_of(groups, groups + count, [](const LoraGroup& group) { return group.slot < 0; })) return rest;

  if (op.norm.weight) {
    float* const normed = scratch.take<float>(int64_t(op.tokens) * op.width);
    parallel_for(op.tokens, kLoraTokens, [&](int token) {
      const int64_t first = int64_t(token) * op.width;
      normalize_row(static_cast<const float*>(op.x) + first, op.width, op.norm, normed + first);
    });
    rest.x = normed, rest.norm = {};
  }
  Linear normed_op = op;
  normed_op.x = rest.x;

  const int ranks = op.lora.segments * op.lora.rank, rank_tiles = ranks / kTileRanks;
  float* const shrunk = scratch.take<float>(int64_t(op.tokens) * ranks);
  parallel_for(count * rank_tiles, [&](int item) {
    const LoraGroup& group = groups[item / rank_tiles];
    if (group.slot < 0) return;
    const LoraBlock block(op, group.slot);
    for_tiles(group, [&](auto tokens, int first) {
      shrink<tokens>(normed_op, block, group.tokens + first, item % rank_tiles * kTileRanks, shrunk);
    });
  });

  const int item_rows = kItemStrips * kStripRows, items = ceil_div(op.weight.rows, item_rows);
  float* const term = scratch.take<float>(int64_t(op.tokens) * op.weight.rows);
  parallel_for(count * items,
               [&](int item) { expand_rows(op, groups[item / items], item % items * item_rows, shrunk, term); });
  rest.added = term;
  return rest;
}

}  // namespace llmc
