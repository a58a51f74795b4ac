// What is done to an operation's arguments on either device, before its kernel sees them.
#include <algorithm>
#include <tuple>

#include "backend.h"

namespace llmc {

int this_rank = 0;

// A term that every rank holds must enter a sum over the ranks only once.
void complete(Linear& op) {
  if (op.summed && this_rank != 0) op.bias = op.residual = nullptr;
  const int kinds = std::min(op.tokens, op.lora.slots + 1);  // as lora_groups() in llmc/abi.py
  op.lora.group_count = kinds + (op.tokens - kinds) / kLoraTokens;
}

void complete(Experts& op) {
  if (op.summed && this_rank != 0) op.down_bias = op.residual = nullptr;
}

void complete(Embed& op) {
  if (op.summed && this_rank != 0) op.replacements = op.residual = nullptr;
  op.first_id = op.summed ? this_rank * op.table.rows : 0;
  op.id_count = std::clamp(op.vocab - op.first_id, 0, op.table.rows);
}

void complete(Attention& op) {
  const int64_t layer_values = int64_t(op.cache_pages) * op.kv_heads * op.page_halves * op.page_values;
  op.cache = static_cast<char*>(op.cache) + op.layer * layer_values * (op.fp8 ? 1 : kStoredBytes);
}

void complete(GroupNorm& op) { op.first_sharer = this_rank / op.sharers * op.sharers; }

void check_strip_bytes(const Matrix& matrix, int64_t planned) {
  if (matrix.strip_bytes() != planned) throw std::runtime_error("a packed matrix has the wrong size");
}

// LLMC_HEAD_SHAPES(X) is X(namespace, head_dim, causal, latent_dim, fp8) for each attention that the library has.
#define LLMC_DECLARE(stack, ...)             \
  namespace stack {                          \
  void attention(const Attention&, Scratch); \
  }
LLMC_HEAD_SHAPES(LLMC_DECLARE)

void attention(const Attention& op, Scratch scratch) {
  const std::tuple<int, int, int, int> shape{op.head_dim, op.causal, op.latent_dim, op.fp8};
#define LLMC_TRY(stack, ...) \
  if (shape == std::tuple(__VA_ARGS__)) return stack::attention(op, scratch);
  LLMC_HEAD_SHAPES(LLMC_TRY)
  throw std::runtime_error("the library has no attention for this head size");
}

}  // namespace llmc
