// A norm that no GEMM follows.
#include "norm.h"
#include "pool.h"

namespace llmc {

void normalize(const Normalize& op) {
  parallel_for(op.tokens, 8, [&](int token) {
    const int64_t start = int64_t(token) * op.width;
    normalize_row(op.x + start, op.width, op.norm, op.out + start);
    for (int i = 0; op.residual && i < op.width; ++i) op.out[start + i] += op.residual[start + i];
  });
}

}  // namespace llmc
