// Adds a block's normed result to the residual stream, and norms that for the next block.
#include "norm.h"
#include "pool.h"

namespace llmc {

void join(const Join& op) {
  parallel_for(op.tokens, 8, [&](int token) {
    const int64_t start = int64_t(token) * op.width;
    float *stream = op.stream + start, *out = static_cast<float*>(op.out) + start;
    const float* result = op.x + start;
    if (op.other) {
      float* sum = static_cast<float*>(__builtin_alloca(op.width * sizeof(float)));
      normalize_row(result, op.width, op.x_norm, sum);
      normalize_row(op.other + start, op.width, op.other_norm, out);
      for (int i = 0; i < op.width; ++i) sum[i] += out[i];
      result = sum;
    }
    normalize_row(result, op.width, op.norm, out);
    const float scale = op.scale ? *op.scale : 1;
    for (int i = 0; i < op.width; ++i) out[i] = stream[i] = (stream[i] + out[i]) * scale;
    if (op.next_norm.weight) normalize_row(out, op.width, op.next_norm, out);
  });
}

}  // namespace llmc
