// What is done to an operation's arguments on either device, before its kernel sees them.
#include <algorithm>

#include "backend.h"

namespace llmc {

int this_rank = 0;

// A term that every rank holds must enter a sum over the ranks only once.
void complete(Linear& op) {
  if (op.summed && this_rank != 0) op.bias = op.residual = nullptr;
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
  const int64_t layer_values = int64_t(op.cache_pages) * op.kv_heads * 2 * op.page_values;
  op.cache = static_cast<char*>(op.cache) + op.layer * layer_values * kStoredBytes;
}

void complete(GroupNorm& op) { op.first_sharer = this_rank / op.sharers * op.sharers; }

void check_strip_bytes(const Matrix& matrix, int64_t planned) {
  if (matrix.strip_bytes() != planned) throw std::runtime_error("a packed matrix has the wrong size");
}

// LLMC_HEAD_SHAPES(X) is X(namespace, head_dim, causal) for each attention that the library has.
#define LLMC_DECLARE(stack, dim, is_causal)  \
  namespace stack {                          \
  void attention(const Attention&, Scratch); \
  }
LLMC_HEAD_SHAPES(LLMC_DECLARE)

void attention(const Attention& op, Scratch scratch) {
#define LLMC_TRY(stack, dim, is_causal) \
  if (op.head_dim == dim && op.causal == is_causal) return stack::attention(op, scratch);
  LLMC_HEAD_SHAPES(LLMC_TRY)
  throw std::runtime_error("the library has no attention for this head size");
}

}  // namespace llmc
