// A gated short convolution. A thread takes some channels of one sequence through all its new tokens.
#include <algorithm>

#include "pool.h"
#include "simd.h"
#include "states.h"

namespace llmc {

void short_conv(const ShortConv& op) {
  constexpr int kPartChannels = 256;
  const int channels = op.states.value_dim, parts = ceil_div(channels, kPartChannels);
  parallel_for(parts * op.batch.sequences, [&](int item) {
    const StateSpan span = state_span(op.batch, item % op.batch.sequences);
    if (!span.count) return;
    const int first = item / op.batch.sequences * kPartChannels, width = std::min(kPartChannels, channels - first);
    float history[kHistory][kPartChannels] = {};
    const auto stored = [&](int slot, int row) { return head_state(op.states, slot, 0) + row * channels + first; };
    const auto save = [&](int slot) {
      for (int row = 0; slot >= 0 && row < kHistory; ++row) std::copy_n(history[row], width, stored(slot, row));
    };
    for (int row = 0; span.source >= 0 && row < kHistory; ++row) {
      std::copy_n(stored(span.source, row), width, history[row]);
    }
    for (int token = span.first; token < span.first + span.count; ++token) {
      const float* b = static_cast<const float*>(op.projected) + int64_t(token) * 3 * channels + first;
      const float *c = b + channels, *x = c + channels;
      float* out = static_cast<float*>(op.out) + int64_t(token) * channels + first;
      for (int i = 0; i < width; i += kLanes) {
        Floats sum = op.bias ? load(op.bias + first + i) : Floats{};
        LLMC_UNROLL for (int row = 0; row < kConvTaps; ++row) {
          const Floats input = row < kHistory ? load(history[row] + i) : load(b + i) * load(x + i);
          const int tap = row - (kConvTaps - op.taps);
          if (tap >= 0) sum = fma(input, load(op.weight + tap * channels + first + i), sum);
          if (row) store(history[row - 1] + i, input);
        }
        store(out + i, sum * load(c + i));
      }
      save(op.batch.slots[token]);
      if (span.target < 0) std::copy_n(history[kHistory - 1], width, journal_entry(op.states, token, 0).inputs + first);
    }
    save(span.target);
  });
}

}  // namespace llmc
