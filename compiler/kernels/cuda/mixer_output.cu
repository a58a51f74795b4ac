// What some mixers do to each token's result before their output matrix.
#include "recurrence.cuh"

namespace llmc {
namespace {

constexpr int kThreads = 256;

// A thread has eight elements.
__global__ void sigmoid_gate_kernel(const Real* x, const Real* gate, int64_t count, Real* out) {
  pdl_launch_dependents();
  pdl_wait();
  const int64_t first = 8 * (int64_t(blockIdx.x) * kThreads + threadIdx.x);
  if (first >= count) return;
  Floats values = load_floats(x + first);
  const Floats gates = load_floats(gate + first);
#pragma unroll
  for (int i = 0; i < 8; ++i) values.at[i] *= sigmoid_of(gates.at[i]);
  store(out + first, narrowed(values));
}

// blockIdx is (token, group).
__global__ void group_norm_kernel(const __grid_constant__ GroupNorm op) {
  pdl_launch_dependents();
  pdl_wait();
  const int width = op.width / op.groups, column = blockIdx.y * width;
  const int64_t first = int64_t(blockIdx.x) * op.width + column;
  float squares = 0;
  for (int i = threadIdx.x; i < width; i += kThreads) squares += op.x[first + i] * op.x[first + i];
  squares = op.squares ? shared_squares(op, blockIdx.x) : block_sum(squares);
  const float factor = rsqrtf(squares / op.group_width + op.norm.eps);
  for (int i = threadIdx.x; i < width; i += kThreads) {
    static_cast<Real*>(op.out)[first + i] = to_real(op.x[first + i] * factor * op.norm.weight[column + i]);
  }
}

}  // namespace

void sigmoid_gate(const SigmoidGate& op) {
  const int64_t count = int64_t(op.tokens) * op.width;
  launch<sigmoid_gate_kernel>(ceil_div(count, 8 * kThreads), kThreads, 0, static_cast<const Real*>(op.x),
                              static_cast<const Real*>(op.gate), count, static_cast<Real*>(op.out));
}

void group_norm(const GroupNorm& op) { launch<group_norm_kernel>(dim3(op.tokens, op.groups), kThreads, 0, op); }

}  // namespace llmc
