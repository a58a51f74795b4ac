// Gated DeltaNet and Mamba-2. A thread takes one head of one sequence through all its new tokens.
//
// A prompt goes in chunks, each of which passes over one strip of the matrix at a time, so the strip stays in L1. Every
// token has the arithmetic of decoding, which gives the same bits however a text is cut into steps.
#include <algorithm>

#include "norm.h"
#include "pool.h"
#include "states.h"
#include "vector_math.h"

namespace llmc {
namespace {

// A strip is [key_dim, kStripValues].
constexpr int kVectors = kStripValues / kLanes;
constexpr int kChains = 4;  // of partial sums over the keys, which hide the FMA's latency
constexpr int kChunkTokens = 32;
constexpr int kMaxStateFloats = kMaxRecurrentDim * kMaxRecurrentDim + kHistory * kMaxHeadChannels;

struct Values {
  Floats at[kVectors];
};

// The sum over the keys of weights[key] * row(key, vector).
template <class Row>
LLMC_ALWAYS Values weighted_sum(const float* weights, int key_dim, Row row) {
  Floats sums[kChains][kVectors] = {};
  for (int first = 0; first < key_dim; first += kChains) {
    LLMC_UNROLL for (int chain = 0; chain < kChains; ++chain) {
      const Floats weight = splat(weights[first + chain]);
      LLMC_UNROLL for (int v = 0; v < kVectors; ++v) sums[chain][v] =
          fma(row(first + chain, v), weight, sums[chain][v]);
    }
  }
  Values total;
  LLMC_UNROLL for (int v = 0; v < kVectors; ++v) total.at[v] = (sums[0][v] + sums[1][v]) + (sums[2][v] + sums[3][v]);
  return total;
}

LLMC_ALWAYS Floats update_in_place(float* at, float decay, float key, Floats update) {
  const Floats updated = fma(splat(key), update, load(at) * decay);
  store(at, updated);
  return updated;
}

void scale_to_length(float* x, int dim, float length) {
  Floats squares = {};
  for (int i = 0; i < dim; i += kLanes) squares = fma(load(x + i), load(x + i), squares);
  const float factor = length / __builtin_sqrtf(lane_sum(squares) + kL2Eps);
  for (int i = 0; i < dim; i += kLanes) store(x + i, load(x + i) * factor);
}

void load_state(const States& states, int source, int head, float* to) {
  if (source < 0) {
    std::fill_n(to, states.state_floats, 0.f);
  } else if (const float* from = head_state(states, source, head); from != to) {
    std::copy_n(from, states.state_floats, to);
  }
}

class Head {
 public:
  Head(const Recurrence& op, const StateSpan& span, int head)
      : op(op), states(op.states), span(span), head(head), drafting(span.target < 0) {
    state = drafting ? private_state : head_state(states, span.target, head);
    load_state(states, span.source, head, state);
  }

  void run() {
    for (int first = span.first, end = span.first + span.count; first < end; first += kChunkTokens) {
      const int count = std::min(kChunkTokens, end - first);
      for (int i = 0; i < count; ++i) prepare(first + i, chunk[i]);
      for (int value = 0; value < states.value_dim; value += kStripValues) {
        for (int i = 0; i < count; ++i) advance(first + i, chunk[i], value);
      }
      for (int i = 0; i < count; ++i) finish(first + i);
    }
  }

 private:
  struct alignas(kCacheLine) Token {
    float mixed[kMaxHeadChannels];  // after the convolution
    float decay, strength;
  };

  const float* projected(int token) const {
    return static_cast<const float*>(op.projected) + int64_t(token) * op.width;
  }
  float* output(int token) const {
    return static_cast<float*>(op.out) + (int64_t(token) * states.heads + head) * states.value_dim;
  }

  void prepare(int token, Token& prepared) {
    const int dim = states.key_dim, channels = head_channels(states), stride = conv_channels(op);
    const float* row = projected(token);
    float* history = state + matrix_floats(states);
    const int starts[] = {0, dim, 2 * dim, channels};
    for (int part = 0; part < 3; ++part) {
      int column = channel_column(op, head, starts[part]);
      for (int channel = starts[part]; channel < starts[part + 1]; channel += kLanes, column += kLanes) {
        Floats sum = op.conv_bias ? load(op.conv_bias + column) : Floats{};
        LLMC_UNROLL for (int tap = 0; tap < kConvTaps; ++tap) {
          const Floats input = load(tap < kHistory ? history + tap * channels + channel : row + column);
          sum = fma(input, load(op.conv_weight + tap * stride + column), sum);
          if (tap) store(history + (tap - 1) * channels + channel, input);
        }
        store(prepared.mixed + channel, sum * sigmoid(sum));
      }
    }
    if (op.delta_rule) {
      scale_to_length(prepared.mixed, dim, 1 / __builtin_sqrtf(dim));
      scale_to_length(prepared.mixed + dim, dim, 1);
    }
    const float dt = row[dt_column(op, head)] + op.dt_bias[head];
    const Gates gates = gates_of(op, expf(op.a_log[head]), dt, row[beta_column(op, head)]);
    prepared.decay = gates.log_decay < -60 ? 0 : expf(gates.log_decay);  // subnormal products are slow
    prepared.strength = gates.strength;

    if (const int snapshot = op.batch.slots[token]; snapshot >= 0) {
      std::copy_n(history, kHistory * channels, head_state(states, snapshot, head) + matrix_floats(states));
    }
    if (drafting) {
      const JournalEntry entry = journal_entry(states, token, head);
      std::copy_n(history + (kHistory - 1) * channels, channels, entry.inputs);
      std::copy_n(prepared.mixed + dim, dim, entry.key);
      *entry.decay = prepared.decay;
    }
  }

  // One token's step on the strip that starts at `value`.
  void advance(int token, const Token& prepared, int value) {
    const int dim = states.key_dim;
    const float *query = prepared.mixed, *key = query + dim, decay = prepared.decay;
    float* strip = state + value * dim;
    const auto at = [&](int row, int v) { return strip + row * kStripValues + v * kLanes; };
    const Values values = load<Values>(key + dim + value);
    Values update = values;
    if (op.delta_rule) {
      const Values recalled = weighted_sum(key, dim, [&](int row, int v) { return load(at(row, v)); });
      LLMC_UNROLL for (int v = 0; v < kVectors; ++v) update.at[v] -= recalled.at[v] * decay;
    }
    LLMC_UNROLL for (int v = 0; v < kVectors; ++v) update.at[v] *= prepared.strength;
    Values out = weighted_sum(
        query, dim, [&](int row, int v) { return update_in_place(at(row, v), decay, key[row], update.at[v]); });
    LLMC_UNROLL for (int v = 0; v < kVectors; ++v) {
      if (op.skip) out.at[v] += values.at[v] * op.skip[head];
      store(output(token) + value + v * kLanes, out.at[v]);
      if (drafting) store(journal_entry(states, token, head).update + value + v * kLanes, update.at[v]);
    }
    if (const int snapshot = op.batch.slots[token]; snapshot >= 0) {
      std::copy_n(strip, dim * kStripValues, head_state(states, snapshot, head) + value * dim);
    }
  }

  void finish(int token) {
    float* out = output(token);
    if (op.norm.weight) normalize_row(out, states.value_dim, op.norm, out);
    const float* z = projected(token) + z_column(op, head);
    for (int i = 0; i < states.value_dim; i += kLanes) store(out + i, load(out + i) * activate(load(z + i), kSilu));
  }

  const Recurrence& op;
  const States& states;
  const StateSpan span;
  const int head;
  const bool drafting;
  float* state;
  Token chunk[kChunkTokens];
  alignas(kCacheLine) float private_state[kMaxStateFloats];  // for draft tokens, which must leave the slot alone
};

void replay_head(const States& states, const Replay& replay, int head) {
  float* state = head_state(states, replay.target, head);
  load_state(states, replay.source, head, state);
  for (int value = 0; value < states.value_dim; value += kStripValues) {
    for (int token = replay.first_token; token < replay.first_token + replay.count; ++token) {
      const JournalEntry entry = journal_entry(states, token, head);
      const Values update = load<Values>(entry.update + value);
      float* at = state + value * states.key_dim;
      for (int row = 0; row < states.key_dim; ++row, at += kStripValues) {
        const float decay = *entry.decay, key = entry.key[row];
        LLMC_UNROLL for (int v = 0; v < kVectors; ++v) update_in_place(at + v * kLanes, decay, key, update.at[v]);
      }
    }
  }
  for (int channel = 0; channel < head_channels(states); ++channel) replay_history(states, replay, head, channel);
}

}  // namespace

void recurrence(const Recurrence& op, Scratch) {
  // By head and then by sequence, so that neighbouring items, which a thread takes together, have equal work in all.
  parallel_for(op.states.heads * op.batch.sequences, [&](int item) {
    const StateSpan span = state_span(op.batch, item % op.batch.sequences);
    if (span.count) Head(op, span, item / op.batch.sequences).run();
  });
}

void replay_states(const States& states, int layers, const Replay* replays, int count) {
  parallel_for(count * layers * states.heads, [&](int item) {
    States of_layer = states;
    of_layer.layer = item / states.heads % layers;
    replay_head(of_layer, replays[item / states.heads / layers], item % states.heads);
  });
}

}  // namespace llmc
