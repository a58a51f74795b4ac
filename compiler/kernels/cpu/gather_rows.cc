// Picks the rows that want logits.
#include <cstring>

#include "backend.h"
#include "pool.h"

namespace llmc {

void gather_rows(const GatherRows& op) {
  parallel_for(op.count, 32, [&](int row) {
    memcpy(op.out + int64_t(row) * op.words, op.x + int64_t(op.rows[row]) * op.words, op.words * sizeof(uint32_t));
  });
}

}  // namespace llmc
