// A gated short convolution. A thread has one channel of one token.
#include "recurrence.cuh"

namespace llmc {
namespace {

constexpr int kThreads = 256;

// blockIdx is (token, 256 channels). The thread of a sequence's first token also takes the others that see the history,
// and then replaces that. So no other thread reads it.
__global__ void short_conv_kernel(const __grid_constant__ ShortConv op) {
  pdl_launch_dependents();
  const int channels = op.states.value_dim, channel = blockIdx.y * kThreads + threadIdx.x;
  const StateSpan span = span_with(op.batch, blockIdx.x);
  const int own = int(blockIdx.x) - span.first;
  pdl_wait();
  if (channel >= channels) return;
  Real* out = static_cast<Real*>(op.out) + int64_t(span.first) * channels + channel;
  if (own >= span.count) {
    out[own * channels] = to_real(0);  // padding
    return;
  }
  if (0 < own && own < kHistory) return;

  const auto projected = [&](int index, int part) {
    return float(static_cast<const Real*>(op.projected)[(int64_t(span.first + index) * 3 + part) * channels + channel]);
  };
  const auto input = [&](int index) {
    if (index >= 0) return projected(index, 0) * projected(index, 2);
    return span.source < 0 ? 0.f : head_state(op.states, span.source, 0)[(kHistory + index) * channels + channel];
  };
  const auto save = [&](int slot, int tokens) {  // a row comes from a later one, so `slot` may be the source
    for (int row = 0; slot >= 0 && row < kHistory; ++row) {
      head_state(op.states, slot, 0)[row * channels + channel] = input(tokens - kHistory + row);
    }
  };
  for (int index = own, end = own ? own + 1 : min(span.count, kHistory); index < end; ++index) {
    float sum = op.bias ? op.bias[channel] : 0.f;
    for (int tap = 0; tap < op.taps; ++tap)
      sum += op.weight[tap * channels + channel] * input(index + 1 - op.taps + tap);
    out[index * channels] = to_real(sum * projected(index, 1));
    save(op.batch.slots[span.first + index], index + 1);
    if (span.target < 0) journal_entry(op.states, span.first + index, 0).inputs[channel] = input(index);
  }
  if (own == 0) save(span.target, span.count);
}

}  // namespace

void short_conv(const ShortConv& op) {
  launch<short_conv_kernel>(dim3(op.batch.tokens, ceil_div(op.states.value_dim, kThreads)), kThreads, 0, op);
}

}  // namespace llmc
