// What some mixers do to each token's result before their output matrix.
#include "pool.h"
#include "states.h"
#include "vector_math.h"

namespace llmc {

void sigmoid_gate(const SigmoidGate& op) {
  parallel_for(op.tokens, 8, [&](int token) {
    const int64_t start = int64_t(token) * op.width;
    const float *x = static_cast<const float*>(op.x) + start, *gate = static_cast<const float*>(op.gate) + start;
    for (int i = 0; i < op.width; i += kLanes) {
      const int left = op.width - i;
      const Floats gated = load_first(x + i, left) * sigmoid(load_first(gate + i, left));
      store_first(static_cast<float*>(op.out) + start + i, gated, left);
    }
  });
}

void group_norm(const GroupNorm& op) {
  const int width = op.width / op.groups;
  parallel_for(op.tokens * op.groups, 8 * op.groups, [&](int item) {
    const float *x = op.x + int64_t(item) * width, *weight = op.norm.weight + item % op.groups * width;
    Floats squares = {};
    for (int i = 0; !op.squares && i < width; i += kLanes) squares = fma(load(x + i), load(x + i), squares);
    const float sum = op.squares ? shared_squares(op, item) : lane_sum(squares);
    const float factor = 1 / __builtin_sqrtf(sum / op.group_width + op.norm.eps);
    float* out = static_cast<float*>(op.out) + int64_t(item) * width;
    for (int i = 0; i < width; i += kLanes) store(out + i, load(x + i) * factor * load(weight + i));
  });
}

}  // namespace llmc
