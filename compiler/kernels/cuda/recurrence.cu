// Gated DeltaNet and Mamba-2, a token at a time, for decoding and for draft tokens. One kernel convolves, updates the
// state, norms and gates. A block holds one head of one sequence in registers, so the state is read and written once.
#include "recurrence.cuh"

namespace llmc {
namespace {

constexpr int kThreads = 256;
constexpr int kOwnChannels = (kMaxHeadChannels + kThreads - 1) / kThreads;
constexpr int kMostTokensUnchunked = 64;  // in a step; every step with draft tokens is this small

// What a thread reads of a token. It is fetched while the token before is worked on.
struct TokenInputs {
  float channel[kOwnChannels], z, dt, beta;
  int snapshot;

  __device__ __forceinline__ TokenInputs(const Recurrence& op, int head, int token) {
#pragma unroll
    for (int i = 0; i < kOwnChannels; ++i) {
      const int own = min(int(threadIdx.x) + i * kThreads, head_channels(op.states) - 1);
      channel[i] = projected_at(op, token, channel_column(op, head, own));
    }
    z = projected_at(op, token, z_column(op, head) + min(int(threadIdx.x), op.states.value_dim - 1));
    dt = projected_at(op, token, dt_column(op, head));
    beta = projected_at(op, token, beta_column(op, head));
    snapshot = op.batch.slots[token];
  }
};

// blockIdx is (head, sequence). A warp has a strip of the matrix, and a thread has up to two channels.
template <int KeyDim>
__global__ void __launch_bounds__(kThreads, 2)
    recurrent_kernel(const __grid_constant__ Recurrence op, int most_tokens) {
  __shared__ __align__(16) float mixed[kMaxHeadChannels], result[kMaxRecurrentDim];
  pdl_launch_dependents();
  const States& states = op.states;
  const int head = blockIdx.x, thread = threadIdx.x, warp = thread / 32, g = thread % 32 / 4, t = thread % 4;
  const int channels = head_channels(states), value_dim = states.value_dim;
  const StateSpan span = state_span(op.batch, blockIdx.y);
  if (!span.count || span.count > most_tokens) return pdl_wait();
  const bool has_strip = warp * kStripValues < value_dim, drafting = span.target < 0;

  // No kernel of this step has written this state, so it is fetched while the projection still runs.
  Strip<KeyDim> strip;
  strip.read(states, has_strip ? span.source : -1, head, warp);
  ConvWindow windows[kOwnChannels];
#pragma unroll
  for (int i = 0; i < kOwnChannels; ++i) windows[i].start(op, span, head, min(thread + i * kThreads, channels - 1), 0);
  const float rate = expf(op.a_log[head]), dt_bias = op.dt_bias[head], skip = op.skip ? op.skip[head] : 0.f;
  const float gamma = op.norm.weight && thread < value_dim ? op.norm.weight[thread] : 1.f;
  const auto save = [&](int slot) {
    if (has_strip) strip.write(states, slot, head, warp);
    float* history = head_state(states, slot, head) + matrix_floats(states);
#pragma unroll
    for (int i = 0; i < kOwnChannels * kHistory; ++i) {
      const int channel = thread + i / kHistory * kThreads;
      if (channel < channels) history[i % kHistory * channels + channel] = windows[i / kHistory].history[i % kHistory];
    }
  };
  const auto output_index = [&](int token) { return (int64_t(token) * states.heads + head) * value_dim + thread; };
  pdl_wait();

  const int end = span.first + span.count;
  TokenInputs coming(op, head, span.first);
#pragma unroll 1
  for (int token = span.first; token < end; ++token) {
    const TokenInputs inputs = coming;
    if (token + 1 < end) coming = TokenInputs(op, head, token + 1);
#pragma unroll
    for (int i = 0; i < kOwnChannels; ++i) {
      const int channel = thread + i * kThreads;
      const float convolved = windows[i].next(inputs.channel[i]);
      if (channel < channels) mixed[channel] = convolved;
      if (channel < channels && drafting) journal_entry(states, token, head).inputs[channel] = inputs.channel[i];
    }
    const Gates gates = gates_of(op, rate, inputs.dt + dt_bias, inputs.beta);
    const float decay = expf(gates.log_decay);
    __syncthreads();

    if (has_strip) {
      // Everything is taken from the old matrix and the unscaled query and key, so one round of shuffles serves.
      const float2 *query = reinterpret_cast<const float2*>(mixed) + t, *key = query + KeyDim / 2;
      float qq = 0, kk = 0, qk = 0, by_query[2] = {}, by_key[2] = {};
#pragma unroll
      for (int tile = 0; tile < KeyDim / 8; ++tile) {
        const float2 q = query[4 * tile], k = key[4 * tile];
        qq += q.x * q.x + q.y * q.y, kk += k.x * k.x + k.y * k.y, qk += q.x * k.x + q.y * k.y;
#pragma unroll
        for (int row = 0; row < 2; ++row) {
          by_query[row] += strip.at[tile][2 * row] * q.x + strip.at[tile][2 * row + 1] * q.y;
          by_key[row] += strip.at[tile][2 * row] * k.x + strip.at[tile][2 * row + 1] * k.y;
        }
      }
      qq = warp_sum<4>(qq), kk = warp_sum<4>(kk), qk = warp_sum<4>(qk);
      const float query_scale = op.delta_rule ? rsqrtf((qq + kL2Eps) * KeyDim) : 1.f;
      const float key_scale = op.delta_rule ? rsqrtf(kk + kL2Eps) : 1.f;
      float update[2];  // times the key's scale
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        const int index = warp * kStripValues + g + 8 * row;
        const float value = mixed[2 * KeyDim + index], recalled = warp_sum<4>(by_key[row]) * key_scale * decay;
        update[row] = (op.delta_rule ? value - recalled : value) * gates.strength * key_scale;
        const float out = (warp_sum<4>(by_query[row]) * decay + qk * update[row]) * query_scale + skip * value;
        if (t == 0) result[index] = out;
        if (t == 0 && drafting) journal_entry(states, token, head).update[index] = update[row];
      }
      asm volatile("" ::: "memory");  // the keys are read again, as keeping them would spill registers
#pragma unroll
      for (int tile = 0; tile < KeyDim / 8; ++tile) {
        const float2 k = key[4 * tile];
#pragma unroll
        for (int i = 0; i < 4; ++i)
          strip.at[tile][i] = fmaf(i % 2 ? k.y : k.x, update[i / 2], strip.at[tile][i] * decay);
      }
    }
    if (drafting && thread < KeyDim) {
      const JournalEntry entry = journal_entry(states, token, head);
      entry.key[thread] = mixed[KeyDim + thread];
      if (thread == 0) *entry.decay = decay;
    }
    __syncthreads();

    float squares = 0;
    for (int i = thread % 32; i < value_dim; i += 32) squares += result[i] * result[i];
    squares = warp_sum<32>(squares);
    const float factor = op.norm.weight ? rsqrtf(squares / value_dim + op.norm.eps) * gamma : 1.f;
    if (thread < value_dim) write_output(op, output_index(token), result[thread] * factor * silu_of(inputs.z));
    if (inputs.snapshot >= 0) save(inputs.snapshot);
  }
  if (!drafting) save(span.target);

  // Padding tokens follow the last sequence.
  if (thread < value_dim && (blockIdx.y + 1 == gridDim.y || !op.batch.sequence[blockIdx.y + 1].count)) {
    for (int token = end; token < op.tokens; ++token) write_output(op, output_index(token), 0);
  }
}

// blockIdx is (head, layer). A thread takes four elements at a time, which Strip explains, through all the tokens.
__global__ void replay_kernel(States states, Replay replay) {
  pdl_launch_dependents();
  pdl_wait();
  const int head = blockIdx.x, tiles = states.key_dim / 8;
  states.layer = blockIdx.y;
  const float4* from = reinterpret_cast<const float4*>(head_state(states, max(replay.source, 0), head));
  float4* to = reinterpret_cast<float4*>(head_state(states, replay.target, head));
  for (int i = threadIdx.x; i < matrix_floats(states) / 4; i += kThreads) {
    const int key = i / 32 % tiles * 8 + i % 4 * 2, value = i / 32 / tiles * kStripValues + i % 32 / 4;
    float4 x = replay.source < 0 ? float4{} : from[i];
    for (int token = replay.first_token; token < replay.first_token + replay.count; ++token) {
      const JournalEntry entry = journal_entry(states, token, head);
      const float decay = *entry.decay, first = entry.key[key], second = entry.key[key + 1];
      const float top = entry.update[value], bottom = entry.update[value + 8];
      x = {fmaf(first, top, x.x * decay), fmaf(second, top, x.y * decay), fmaf(first, bottom, x.z * decay),
           fmaf(second, bottom, x.w * decay)};
    }
    to[i] = x;
  }
  for (int channel = threadIdx.x; channel < head_channels(states); channel += kThreads) {
    replay_history(states, replay, head, channel);
  }
}

}  // namespace

void recurrence(const Recurrence& op, Scratch scratch) {
  // The chunked kernels need TF32.
  const bool chunked = LLMC_SM >= 80 && op.tokens > kMostTokensUnchunked && op.tokens > op.batch.sequences;
  with_key_dim(op.states.key_dim, [&](auto key_dim) {
    launch<recurrent_kernel<decltype(key_dim)::value>>(dim3(op.states.heads, op.batch.sequences), kThreads, 0, op,
                                                       chunked ? kMostRecurrentTokens : op.tokens);
  });
#if LLMC_SM >= 80
  if (chunked) recurrence_chunked(op, scratch);
#endif
}

void replay_states(const States& states, int layers, const Replay* replays, int count) {
  for (int i = 0; i < count; ++i) launch<replay_kernel>(dim3(states.heads, layers), kThreads, 0, states, replays[i]);
}

}  // namespace llmc
