// The sampler: a block to a row, in a few passes over its logits and with no sorting.
#include "noise.h"
#include "numbers.cuh"

namespace llmc {
namespace {

constexpr int kThreads = 1024;
constexpr float kLargestLogit = 3e38f;  // a tiny repetition penalty must not make a logit infinite

// Floats as unsigned numbers in the same order, and back.
__device__ unsigned ordered(float x) {
  const unsigned bits = __float_as_uint(x + 0.f);  // -0 becomes 0
  return bits ^ (bits >> 31 ? ~0u : 1u << 31);
}
__device__ float unordered(unsigned key) { return __uint_as_float(key ^ (key >> 31 ? 1u << 31 : ~0u)); }

template <class Visit>
__device__ __forceinline__ void each(const float* logits, int count, Visit visit) {
  constexpr int kLoads = 8;  // in flight for each thread
  for (int first = 4 * threadIdx.x; first < count; first += 4 * kThreads * kLoads) {
    float4 values[kLoads];
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      if (first + 4 * kThreads * i < count) values[i] = load<float4>(logits + first + 4 * kThreads * i);
    }
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const int token = first + 4 * kThreads * i;
      if (token + 3 < count) {
        visit(token, values[i].x), visit(token + 1, values[i].y), visit(token + 2, values[i].z),
            visit(token + 3, values[i].w);
      }
    }
  }
  if (const int token = count / 4 * 4 + threadIdx.x; token < count) visit(token, logits[token]);
}

struct Best {
  float score;
  int token;  // -1 if every score is -inf
};

// The highest score(token, logit); ties go to the lower id.
template <class Score>
__device__ __forceinline__ Best highest(const float* logits, int count, Score score) {
  Best best{-INFINITY, -1};
  each(logits, count, [&](int token, float logit) {
    if (const float value = score(token, logit); value > best.score) best = {value, token};
  });
  using Key = unsigned long long;
  const Key key =
      over_block(Key(ordered(best.score)) << 32 | ~unsigned(best.token), [](Key a, Key b) { return max(a, b); });
  return {unordered(key >> 32), int(~unsigned(key))};
}

template <class Term>
__device__ __forceinline__ float total(const float* logits, int count, Term term) {
  float sum = 0;
  each(logits, count, [&](int, float logit) { sum += term(logit); });
  return block_sum(sum);
}

// NaN counts as +inf, so one look at the result tells whether all are sound.
__device__ Best likeliest(const float* logits, int count) {
  return highest(logits, count, [](int, float logit) { return fminf(logit, INFINITY); });
}

__device__ __forceinline__ float gumbel(NoiseKey key, int token) {
  const float v = fminf((float(noise_bits(key, uint32_t(token))) + 0.5f) * 0x1p-31f, 1 - 0x1p-24f);
  const float exponential = v < 0.03f ? v * (1 + v * (0.5f + v * (1 / 3.f + v * 0.25f))) : -__logf(1 - v);
  return -__logf(exponential);
}

// A value that the k likeliest reach, and no others but their ties.
__device__ float top_k_floor(const float* logits, int count, int k, float peak) {
  unsigned low = ordered(-INFINITY), high = ordered(peak);
  for (float reach = 4; low < high; reach *= 2) {
    // The floor is seldom far below the peak, so look there before halving the whole range.
    unsigned middle = low + (high - low + 1) / 2;
    if (low == ordered(-INFINITY) && reach < 1e3f) middle = min(high, ordered(peak - reach));
    const float floor = unordered(middle);
    const float above = total(logits, count, [&](float logit) { return float(logit >= floor); });
    if (above == k) return floor;
    above > k ? low = middle : high = middle - 1;
  }
  return unordered(low);
}

__device__ int sample_token(const SampleRow& row, const float* logits, int count, Best top) {
  if (row.temperature == 0) return top.token;
  const float cold = fminf(1 / row.temperature, kLargestLogit);
  const NoiseKey key = noise_key(row);
  float floor = row.top_k > 0 && row.top_k < count ? top_k_floor(logits, count, row.top_k, top.score) : -INFINITY;
  const auto mass_from = [&](float least) {
    return total(logits, count, [&](float logit) { return logit >= least ? __expf((logit - top.score) * cold) : 0.f; });
  };
  const float nucleus = row.top_p < 1 ? row.top_p * mass_from(floor) : INFINITY;
  if (row.min_p > 0) floor = fmaxf(floor, top.score + row.temperature * logf(row.min_p));
  // The winner among more tokens than the nucleus is also the nucleus's own if it lies inside. If it does not, neither
  // does any token as unlikely, so the next round has fewer.
  while (true) {
    const int token = highest(logits, count, [&](int token, float logit) {
                        return logit >= floor ? (logit - top.score) * cold + gumbel(key, token) : -INFINITY;
                      }).token;
    if (token < 0 || row.top_p >= 1 || logits[token] == top.score) return token;
    floor = unordered(ordered(logits[token]) + 1);
    if (mass_from(floor) < nucleus) return token;
  }
}

// Applies the penalties, bias and mask. `out` may be `logits`.
__device__ void adjust(const Sample& op, const SampleRow& row, const uint32_t* counts, const float* logits,
                       float* out) {
  for (int token = threadIdx.x; token < op.usable; token += kThreads) {
    float logit = logits[token];
    if (const uint32_t count = counts ? counts[token] : 0) {
      logit = logit > 0 ? logit / row.repetition_penalty : logit * row.repetition_penalty;
      if (const uint32_t times = count & ~kInPrompt) logit -= row.presence_penalty + row.frequency_penalty * times;
    }
    const bool allowed = row.mask_start < 0 || op.extras[row.mask_start + token / 32] >> token % 32 & 1;
    out[token] = allowed ? fminf(logit, kLargestLogit) : -INFINITY;
  }
  __syncthreads();
  for (int i = threadIdx.x; i < row.bias_count; i += kThreads) {
    const int32_t* entry = op.extras + row.bias_start + 2 * i;
    if (unsigned(entry[0]) < unsigned(op.usable)) out[entry[0]] += __int_as_float(entry[1]);
  }
  __syncthreads();
}

__global__ void __launch_bounds__(kThreads) sample_rows(Sample op, float* spare) {
  pdl_launch_dependents();
  const SampleRow row = op.row[blockIdx.x];
  pdl_wait();
  if (row.seq_index < 0 && row.target < 0) return;
  const float* logits = op.logits + int64_t(blockIdx.x) * op.stride;
  float* const capped = spare + int64_t(2 * blockIdx.x) * op.stride;
  float* const adjusted = capped + op.stride;
  SampledToken& out = op.out[blockIdx.x];
  const Best first = likeliest(logits, op.vocab);
  const bool sound = first.token >= 0 && first.score < INFINITY;
  Best top = first;
  if (op.softcap) {
    each(logits, op.vocab, [&](int token, float logit) { capped[token] = op.softcap * tanhf(logit / op.softcap); });
    __syncthreads();
    top = likeliest(logits = capped, op.vocab);
  }

  int token = sound && row.target < op.vocab ? row.target : -1;
  if (row.seq_index >= 0) {
    const bool penalized = row.presence_penalty || row.frequency_penalty || row.repetition_penalty != 1;
    uint32_t* counts = penalized ? op.counts + int64_t(row.seq_index) * op.stride : nullptr;
    const bool changed = penalized || row.bias_count || row.mask_start >= 0;
    if (changed) adjust(op, row, counts, logits, adjusted);
    const float* final = changed ? adjusted : logits;
    const Best best = changed || top.token >= op.usable ? likeliest(final, op.usable) : top;
    token = sound && best.token >= 0 && best.score < INFINITY ? sample_token(row, final, op.usable, best) : -1;
    if (threadIdx.x == 0) {
      op.last_tokens[row.seq_index] = max(token, 0);
      if (counts && token >= 0) ++counts[token];
    }
  }
  if (threadIdx.x == 0) out.token = token;
  if (row.top_logprobs < 0 || token < 0) return;

  const float log_total = logf(total(logits, op.vocab, [&](float logit) { return __expf(logit - top.score); }));
  if (threadIdx.x == 0) out.logprob = logits[token] - top.score - log_total;
  Best previous{INFINITY, -1};
  for (int place = 0; place < row.top_logprobs; ++place) {
    previous = highest(logits, op.usable, [&](int token, float logit) {
      return logit < previous.score || (logit == previous.score && token > previous.token) ? logit : -INFINITY;
    });
    if (threadIdx.x == 0) out.top[place] = {previous.token, previous.score - top.score - log_total};
  }
}

}  // namespace

void sample(const Sample& op, Scratch scratch) {
  launch<sample_rows>(op.rows, kThreads, 0, op, scratch.take<float>(int64_t(2) * op.rows * op.stride));
}

}  // namespace llmc
