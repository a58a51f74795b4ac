// Where things lie in a recurrent layer's state, its journal and its input. ../signatures.py explains all three.
#pragma once

#include <cmath>

#include "backend.h"

namespace llmc {

constexpr int kHistory = kConvTaps - 1;
constexpr int kStripValues = 16;  // a head's matrix is stored, and worked on, in strips of so many values
constexpr int kMaxRecurrentDim = 128, kMaxHeadChannels = 3 * kMaxRecurrentDim;
constexpr float kL2Eps = 1e-6f;

// One sequence's share of a step.
struct StateSpan {
  int first, count;  // among the step's tokens
  int start;         // the position of the first
  int source, target;
};

LLMC_INLINE StateSpan state_span(const Batch& batch, int index) {
  const Sequence sequence = batch.sequence[index];
  if (!sequence.count) return {};
  const int32_t* slots = batch.pages + sequence.first_page;
  return {sequence.first_token, sequence.count, sequence.length - sequence.count, slots[0], slots[1]};
}

// The last span that starts at or before `token`. A padding token lies beyond its end.
LLMC_INLINE StateSpan span_with(const Batch& batch, int token) {
  int low = 0;
  for (int high = batch.sequences; high - low > 1;) {
    const int middle = (low + high) / 2;
    (batch.sequence[middle].count && batch.sequence[middle].first_token <= token ? low : high) = middle;
  }
  return state_span(batch, low);
}

// A head's channels are its query, its key and its value.
LLMC_INLINE int head_channels(const States& states) { return 2 * states.key_dim + states.value_dim; }
LLMC_INLINE int matrix_floats(const States& states) { return states.key_dim * states.value_dim; }

// The head's matrix, and then its history: [kHistory, head_channels], the oldest token first.
LLMC_INLINE float* head_state(const States& states, int slot, int head) {
  return states.data + ((int64_t(states.layer) * states.slots + slot) * states.heads + head) * states.state_floats;
}

// What a token did to a head: matrix = matrix * decay + outer(key, update), and `inputs` joined the history.
struct JournalEntry {
  float *inputs, *key, *update, *decay;
};

LLMC_INLINE JournalEntry journal_entry(const States& states, int token, int head) {
  const int64_t row = int64_t(states.layer) * states.journal_rows + token;
  float* inputs = states.journal + (row * states.heads + head) * states.journal_floats;
  float* key = inputs + head_channels(states);
  return {inputs, key, key + states.key_dim, key + states.key_dim + states.value_dim};
}

// One channel of the history that the accepted tokens leave. `states.layer` says in which layer.
LLMC_INLINE void replay_history(const States& states, const Replay& replay, int head, int channel) {
  const int channels = head_channels(states), at = matrix_floats(states) + channel;
  for (int row = 0; row < kHistory; ++row) {  // a row comes from a later one, so the slots may be the same
    const int token = replay.count - kHistory + row;
    float input = 0;
    if (token >= 0) {
      input = journal_entry(states, replay.first_token + token, head).inputs[channel];
    } else if (replay.source >= 0) {
      input = head_state(states, replay.source, head)[at + (kHistory + token) * channels];
    }
    head_state(states, replay.target, head)[at + row * channels] = input;
  }
}

// ---- A row of Recurrence::projected

LLMC_INLINE int conv_channels(const Recurrence& op) {
  return 2 * op.key_heads * op.states.key_dim + op.states.heads * op.states.value_dim;
}

// Of one of a head's channels. It also indexes the convolution's weights.
LLMC_INLINE int channel_column(const Recurrence& op, int head, int channel) {
  const int dim = op.states.key_dim, key_head = head / (op.states.heads / op.key_heads);
  if (channel < dim) return key_head * dim + channel;
  if (channel < 2 * dim) return (op.key_heads + key_head - 1) * dim + channel;
  return 2 * (op.key_heads - 1) * dim + head * op.states.value_dim + channel;
}

LLMC_INLINE int z_column(const Recurrence& op, int head) { return conv_channels(op) + head * op.states.value_dim; }
LLMC_INLINE int dt_column(const Recurrence& op, int head) { return z_column(op, op.states.heads) + head; }
// Without the delta rule there is no such input, and this names one that can be read in its place.
LLMC_INLINE int beta_column(const Recurrence& op, int head) {
  return dt_column(op, head) + (op.delta_rule ? int(round_up(op.states.heads, 8)) : 0);
}

struct Gates {
  float log_decay;
  float strength;  // of the update
};

// `rate` is exp(a_log), and `dt` has its bias already.
LLMC_INLINE Gates gates_of(const Recurrence& op, float rate, float dt, float beta) {
  dt = dt > 20 ? dt : log1pf(expf(dt));
  if (dt < op.dt_min) dt = op.dt_min;
  if (op.dt_max && dt > op.dt_max) dt = op.dt_max;
  return {-rate * dt, op.delta_rule ? 1 / (1 + expf(-beta)) : dt};
}

// The sum of a token's squares over the ranks that share this rank's group.
LLMC_INLINE float shared_squares(const GroupNorm& op, int token) {
  const int each = op.gathered / op.ranks;
  float sum = 0;
  for (int i = op.first_sharer * each; i < (op.first_sharer + op.sharers) * each && i < op.gathered; ++i) {
    sum += op.squares[int64_t(token) * op.gathered + i];
  }
  return sum;
}

}  // namespace llmc
