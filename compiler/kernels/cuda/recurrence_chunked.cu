// Gated DeltaNet and Mamba-2 on prompts: the tokens of a chunk update the state together, on the tensor cores.
//
// With S the matrix before a chunk, and g[t] the sum of its log decays up to token t:
//   U = T (V - exp(g) K S)        the updates; without the delta rule, U = T V
//   O = exp(g) Q S + M U          M[t, j] = exp(g[t] - g[j]) q[t] . k[j], for j <= t
//   S = exp(g[last]) S + K^T (exp(g[last] - g) U)
// T is lower triangular. It holds the updates' strengths, and what each token takes back of the ones before it. T and M
// do not depend on S, so `prepare_kernel` makes them for all chunks at once. `scan_kernel` then takes S through the
// chunks in order, and `finish_kernel` norms and gates.
//
// A chunk ends where a page does, which is where snapshots are taken. Operands are TF32: a state can outgrow float16.
#include "recurrence.cuh"

#if LLMC_SM >= 80

namespace llmc {
namespace {

constexpr int kChunk = kPageTokens, kThreads = kChunk * kChunk;
static_assert(kChunk == 16, "a half warp has a chunk");

// A token's coefficients for one head: its rows of T and M, exp(g[t]) and exp(g[last] - g[t]).
constexpr int kRowOfT = 0, kRowOfM = kChunk, kSinceStart = 2 * kChunk, kUntilEnd = kSinceStart + 1, kCoefficients = 40;

struct Prepared {
  float* mixed;         // [tokens, conv_channels], after the convolution. The scan replaces the values by O.
  float* coefficients;  // [tokens, heads, kCoefficients]
};

// How many tokens there are from a span's token `index` to the end of its chunk.
__device__ __forceinline__ int chunk_length(const StateSpan& span, int index) {
  return min(span.count - index, kChunk - (span.start + index) % kChunk);
}

// Calls write(row, convolved) for the `count` tokens from `index` on.
template <class Write>
__device__ __forceinline__ void convolve(const Recurrence& op, const StateSpan& span, int index, int count, int head,
                                         int channel, Write write) {
  ConvWindow window;
  window.start(op, span, head, channel, index);
  const int column = channel_column(op, head, channel);
  float inputs[kChunk];
#pragma unroll
  for (int row = 0; row < kChunk; ++row)
    inputs[row] = projected_at(op, span.first + index + min(row, count - 1), column);
#pragma unroll
  for (int row = 0; row < kChunk; ++row) {
    const float convolved = window.next(inputs[row]);
    if (row < count) write(row, convolved);
  }
}

// One chunk, for one key head and the heads that share it. Rows from `count` on are stale, and reach no result.
__device__ __forceinline__ void prepare_chunk(const Recurrence& op, const Prepared& prepared, const StateSpan& span,
                                              int index, int count) {
  __shared__ __align__(16) float vectors[2][kChunk][kMaxRecurrentDim + 4];  // queries and keys
  __shared__ float query_key[kChunk][kChunk], key_key[kChunk][kChunk];
  const int dim = op.states.key_dim, value_dim = op.states.value_dim, group = op.states.heads / op.key_heads;
  const int first_head = blockIdx.y * group, first = span.first + index;
  const int half = threadIdx.x / kChunk, own = threadIdx.x % kChunk;
  const auto mixed = [&](int row, int head, int channel) -> float& {
    return prepared.mixed[int64_t(first + row) * conv_channels(op) + channel_column(op, head, channel)];
  };

  __syncthreads();  // the block's chunk before is done
  for (int i = threadIdx.x; i < 2 * dim; i += kThreads) {
    convolve(op, span, index, count, first_head, i, [&](int row, float x) { vectors[i / dim][row][i % dim] = x; });
  }
  for (int i = threadIdx.x; i < group * value_dim; i += kThreads) {
    const int head = first_head + i / value_dim, channel = 2 * dim + i % value_dim;
    float* to = &mixed(0, head, channel);
    convolve(op, span, index, count, head, channel, [&](int row, float x) { to[row * conv_channels(op)] = x; });
  }
  __syncthreads();

  // A half warp scales a token's query and key.
  for (int is_key = 0; is_key < 2; ++is_key) {
    float *vector = vectors[is_key][half], squares = 0;
    for (int i = own; i < dim; i += kChunk) squares += vector[i] * vector[i];
    squares = warp_sum<kChunk>(squares);
    const float scale = op.delta_rule ? rsqrtf((squares + kL2Eps) * (is_key ? 1 : dim)) : 1.f;
    float* to = &mixed(min(half, count - 1), first_head, is_key * dim);
    for (int i = own; half < count && i < dim; i += kChunk) to[i] = vector[i] *= scale;
  }
  __syncthreads();

  float qk = 0, kk = 0;
  for (int i = 0; own <= half && half < count && i < dim; i += 4) {
    const float4 q = load<float4>(&vectors[0][half][i]), k = load<float4>(&vectors[1][half][i]);
    const float4 earlier = load<float4>(&vectors[1][own][i]);
    qk += q.x * earlier.x + q.y * earlier.y + q.z * earlier.z + q.w * earlier.w;
    kk += k.x * earlier.x + k.y * earlier.y + k.z * earlier.z + k.w * earlier.w;
  }
  query_key[half][own] = qk, key_key[half][own] = op.delta_rule ? kk : 0.f;
  __syncthreads();

  // A half warp has a head. A thread has one token's gates, and solves for that token's column of T.
  for (int base = 0; base + half / 2 * 2 < group; base += kChunk) {  // both halves of a warp go round together
    const bool real = base + half < group;
    const int head = first_head + min(base + half, group - 1), token = first + min(own, count - 1);
    const float dt = projected_at(op, token, dt_column(op, head)) + op.dt_bias[head];
    const Gates gates = gates_of(op, expf(op.a_log[head]), dt, projected_at(op, token, beta_column(op, head)));
    // A decay below exp(-100) is 0 anyway, and a huge term would swallow the small ones in the differences below.
    float g = own < count ? (gates.log_decay < -100 ? -100.f : gates.log_decay) : 0.f;
#pragma unroll
    for (int distance = 1; distance < kChunk; distance *= 2) {
      const float earlier = __shfl_up_sync(~0u, g, distance, kChunk);
      if (own >= distance) g += earlier;
    }
    const auto coefficients = [&](int row) {
      return prepared.coefficients + (int64_t(first + row) * op.states.heads + head) * kCoefficients;
    };
    float column[kChunk];  // of T without its decays, which factor out
#pragma unroll
    for (int row = 0; row < kChunk; ++row) {
      float rest = row == own;
#pragma unroll
      for (int j = 0; j < row; ++j) rest -= key_key[row][j] * column[j];
      column[row] = rest * __shfl_sync(~0u, gates.strength, row, kChunk);
      const float between = __shfl_sync(~0u, g, row, kChunk) - g, decay = own <= row ? __expf(between) : 0.f;
      if (real && row < count) {
        coefficients(row)[kRowOfT + own] = column[row] * decay;
        coefficients(row)[kRowOfM + own] = query_key[row][own] * decay;
      }
    }
    const float last = __shfl_sync(~0u, g, kChunk - 1, kChunk);
    if (real && own < count) coefficients(own)[kSinceStart] = expf(g), coefficients(own)[kUntilEnd] = expf(last - g);
  }
}

// blockIdx is (16 of the step's tokens, key head). A block takes the chunks that start among its tokens.
__global__ void __launch_bounds__(kThreads) prepare_kernel(const __grid_constant__ Recurrence op, Prepared prepared) {
  pdl_launch_dependents();
  pdl_wait();
  for (int token = blockIdx.x * kChunk, end = token + kChunk; token < end;) {
    const StateSpan span = span_with(op.batch, token);
    const int index = token - span.first;
    if (index >= span.count) return;
    const int count = chunk_length(span, index);
    if (span.count > kMostRecurrentTokens && (index == 0 || (span.start + index) % kChunk == 0)) {
      prepare_chunk(op, prepared, span, index, count);
    }
    token += count;
  }
}

// c[16, 8] += a[16, 8] * b[8, 8], where `a` is laid out as an accumulator, and lane (g, t) gives rows 2t and 2t + 1 of
// b's column g. With `split`, and in a float32 build, it also multiplies what TF32 rounds away (3xTF32).
__device__ __forceinline__ void mma_tf32(float (&c)[4], const float (&a)[4], float2 b, bool split = false) {
  const auto high = [](float x) { return __uint_as_float((__float_as_uint(x) + 0x1000) & 0xffffe000u); };
  const auto low = [&](float x) { return x - high(x); };
#define LLMC_PRODUCT(f, h) LLMC_MMA("m16n8k8.row.col.f32.tf32.tf32", f(a[0]), f(a[2]), f(a[1]), f(a[3]), h(b.x), h(b.y))
  if (split || sizeof(Real) == 4) {
    LLMC_PRODUCT(low, high);
    LLMC_PRODUCT(high, low);
  }
  LLMC_PRODUCT(high, high);
}

constexpr int kScanWarps = 4, kScanThreads = 32 * kScanWarps, kScanValues = kScanWarps * kStripValues, kStages = 3;

// A chunk in shared memory. The rows' padding spreads them over the banks. A short chunk repeats its last token.
template <int KeyDim>
struct alignas(16) Stage {
  float queries[kChunk][KeyDim + 8], keys[kChunk][KeyDim + 8];
  float values[kChunk][kScanValues + 4], coefficients[kChunk][kCoefficients];
};

// One chunk on a warp's strip. All is transposed: accumulators are [16 values, 8 tokens], so they serve as A operands.
template <int KeyDim>
__device__ __forceinline__ void scan_chunk(const Stage<KeyDim>& stage, int count, bool delta_rule, float skip,
                                           Strip<KeyDim>& strip, float (&out)[2][4]) {
  const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4, first_value = threadIdx.x / 32 * kStripValues;
  const auto pair = [](const float& first) { return *reinterpret_cast<const float2*>(&first); };
  float by_query[2][4] = {}, by_key[2][4] = {};
#pragma unroll
  for (int i = 0; i < 2 * strip.kTiles; ++i) {
    mma_tf32(by_query[i % 2], strip.at[i / 2], pair(stage.queries[i % 2 * 8 + g][i / 2 * 8 + 2 * t]));
    mma_tf32(by_key[i % 2], strip.at[i / 2], pair(stage.keys[i % 2 * 8 + g][i / 2 * 8 + 2 * t]));
  }
  float rest[2][4], update[2][4] = {};
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const int n = i / 4, e = i % 4, row = 8 * n + 2 * t + e % 2;
    const float value = stage.values[row][first_value + g + e / 2 * 8], decay = stage.coefficients[row][kSinceStart];
    rest[n][e] = delta_rule ? value - decay * by_key[n][e] : value;
    out[n][e] = decay * by_query[n][e] + skip * value;
  }
  // T and M are lower triangular, so three of their four tiles count. T's terms cancel, so they need 3xTF32.
  const auto times_triangle = [&](float (&c)[2][4], const float (&a)[2][4], int first) {
#pragma unroll
    for (int i = 0; i < 3; ++i) {
      const int n = (i + 1) / 2, inner = i / 2;
      mma_tf32(c[n], a[inner], pair(stage.coefficients[8 * n + g][first + 8 * inner + 2 * t]), first == kRowOfT);
    }
  };
  times_triangle(update, rest, kRowOfT);
  times_triangle(out, update, kRowOfM);
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const int row = i / 4 * 8 + 2 * t + i % 2;
    update[i / 4][i % 4] *= row < count ? stage.coefficients[row][kUntilEnd] : 0.f;
  }
  const float decay = stage.coefficients[kChunk - 1][kSinceStart];
#pragma unroll
  for (int tile = 0; tile < strip.kTiles; ++tile) {
    float added[4] = {};  // tensor cores truncate their sums, so the state is added outside
#pragma unroll
    for (int n = 0; n < 2; ++n) {
      mma_tf32(added, update[n],
               {stage.keys[8 * n + 2 * t][8 * tile + g], stage.keys[8 * n + 2 * t + 1][8 * tile + g]});
    }
#pragma unroll
    for (int e = 0; e < 4; ++e) strip.at[tile][e] = fmaf(strip.at[tile][e], decay, added[e]);
  }
}

// blockIdx is (64 values, head, sequence).
template <int KeyDim>
__global__ void __launch_bounds__(kScanThreads) scan_kernel(const __grid_constant__ Recurrence op, Prepared prepared) {
  extern __shared__ uint4 shared[];
  Stage<KeyDim>* stages = reinterpret_cast<Stage<KeyDim>*>(shared);
  pdl_launch_dependents();
  const States& states = op.states;
  const StateSpan span = state_span(op.batch, blockIdx.z);
  pdl_wait();
  if (span.count <= kMostRecurrentTokens) return;

  const int head = blockIdx.y, own_strip = blockIdx.x * kScanWarps + threadIdx.x / 32, stride = conv_channels(op);
  const int values = min(kScanValues, states.value_dim - int(blockIdx.x) * kScanValues);
  const int query_column = channel_column(op, head, 0), key_column = channel_column(op, head, KeyDim);
  const int value_column = channel_column(op, head, 2 * KeyDim + blockIdx.x * kScanValues);
  const bool has_strip = own_strip * kStripValues < states.value_dim;
  const float skip = op.skip ? op.skip[head] : 0.f;

  int fetched = 0;
  const auto fetch_chunk = [&](Stage<KeyDim>& stage) {  // eight threads to a token
    if (fetched < span.count) {
      const int count = chunk_length(span, fetched), row = threadIdx.x / 8;
      const int64_t token = span.first + fetched + min(row, count - 1);
      const auto copy_row = [&](float* to, const float* from, int floats) {
        const unsigned address = shared_address(to);
        for (int i = threadIdx.x % 8 * 4; i < floats; i += 32) cp_async(address + 4 * i, from + i);
      };
      const float* mixed = prepared.mixed + token * stride;
      copy_row(stage.queries[row], mixed + query_column, KeyDim);
      copy_row(stage.keys[row], mixed + key_column, KeyDim);
      copy_row(stage.values[row], mixed + value_column, values);
      copy_row(stage.coefficients[row], prepared.coefficients + (token * states.heads + head) * kCoefficients,
               kCoefficients);
      fetched += count;
    }
    cp_async_commit();
  };
  for (int i = 0; i < kStages - 1; ++i) fetch_chunk(stages[i]);

  Strip<KeyDim> strip;
  strip.read(states, has_strip ? span.source : -1, head, own_strip);
  const auto save = [&](int slot, int tokens) {  // the state after so many of the span's tokens
    if (has_strip) strip.write(states, slot, head, own_strip);
    float* history = head_state(states, slot, head) + matrix_floats(states);
    for (int channel = threadIdx.x; blockIdx.x == 0 && channel < head_channels(states); channel += kScanThreads) {
      for (int row = 0; row < kHistory; ++row) {
        history[row * head_channels(states) + channel] = conv_input(op, span, head, channel, tokens - kHistory + row);
      }
    }
  };

#pragma unroll 1
  for (int index = 0, stage = 0; index < span.count; stage = (stage + 1) % kStages) {
    const int count = chunk_length(span, index), snapshot = op.batch.slots[span.first + index + count - 1];
    cp_async_wait<kStages - 2>();
    __syncthreads();  // this chunk has arrived, and every warp is done with the one before
    fetch_chunk(stages[(stage + kStages - 1) % kStages]);
    if (has_strip) {
      float out[2][4];
      scan_chunk(stages[stage], count, op.delta_rule, skip, strip, out);
      float* to = prepared.mixed + int64_t(span.first + index) * stride + value_column;
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const int row = i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2;
        const int value = threadIdx.x / 32 * kStripValues + threadIdx.x % 32 / 4 + i / 2 % 2 * 8;
        if (row < count) to[row * stride + value] = out[i / 4][i % 4];
      }
    }
    index += count;
    if (snapshot >= 0) save(snapshot, index);
  }
  save(span.target, span.count);
}

// A block has a token, and a warp has a head at a time.
__global__ void __launch_bounds__(kThreads) finish_kernel(const __grid_constant__ Recurrence op, Prepared prepared) {
  constexpr int kOwn = kMaxRecurrentDim / 32;
  pdl_launch_dependents();
  const int token = blockIdx.x, lane = threadIdx.x % 32, dim = op.states.value_dim;
  const StateSpan span = span_with(op.batch, token);
  pdl_wait();
  if (span.count <= kMostRecurrentTokens) return;
  const bool padding = token >= span.first + span.count;
  const float* row = prepared.mixed + int64_t(token) * conv_channels(op) + channel_column(op, 0, 2 * op.states.key_dim);
  for (int head = threadIdx.x / 32; head < op.states.heads; head += kThreads / 32) {
    float results[kOwn], z[kOwn], squares = 0;
#pragma unroll
    for (int i = 0; i < kOwn; ++i) {
      const bool real = lane + 32 * i < dim && !padding;
      results[i] = real ? row[head * dim + lane + 32 * i] : 0.f;
      z[i] = real ? projected_at(op, token, z_column(op, head) + lane + 32 * i) : 0.f;
      squares += results[i] * results[i];
    }
    const float factor = rsqrtf(warp_sum<32>(squares) / dim + op.norm.eps);
#pragma unroll
    for (int i = 0; i < kOwn; ++i) {
      const int value = lane + 32 * i;
      if (value >= dim) break;
      const float normed = op.norm.weight ? results[i] * factor * op.norm.weight[value] : results[i];
      write_output(op, (int64_t(token) * op.states.heads + head) * dim + value, normed * silu_of(z[i]));
    }
  }
}

}  // namespace

void recurrence_chunked(const Recurrence& op, Scratch scratch) {
  const States& states = op.states;
  Prepared prepared;
  prepared.mixed = scratch.take<float>(int64_t(op.tokens) * conv_channels(op));
  prepared.coefficients = scratch.take<float>(int64_t(op.tokens) * states.heads * kCoefficients);
  launch<prepare_kernel>(dim3(ceil_div(op.tokens, kChunk), op.key_heads), kThreads, 0, op, prepared);
  with_key_dim(states.key_dim, [&](auto key_dim) {
    constexpr int kKeyDim = decltype(key_dim)::value, kShared = kStages * sizeof(Stage<kKeyDim>);
    const dim3 grid(ceil_div(states.value_dim, kScanValues), states.heads, op.batch.sequences);
    launch<scan_kernel<kKeyDim>, kShared>(grid, kScanThreads, kShared, op, prepared);
  });
  launch<finish_kernel>(op.tokens, kThreads, 0, op, prepared);
}

}  // namespace llmc

#endif
