// Samples and scores tokens. Nothing is sorted: every filter comes down to a floor under the logits.
#include <math.h>

#include "noise.h"
#include "pool.h"
#include "vector_math.h"

namespace llmc {
namespace {

constexpr float kLowest = -__FLT_MAX__;

// A row's first `count` logits. Whole vectors can be read.
struct Logits {
  const float* values;
  int count;

  // Calls visit(first id, vector) for each vector; lanes beyond the count hold -inf.
  template <class Visit>
  void each(Visit visit) const {
    int i = 0;
    for (; i + kLanes <= count; i += kLanes) visit(i, load(values + i));
    if (i < count) visit(i, lane_numbers() + i < count ? load(values + i) : splat(-kInfinity));
  }
};

struct Peak {
  float logit;
  int token;   // the first that has the largest logit
  bool sound;  // no logit is NaN or +inf
};

Peak find_peak(Logits logits) {
  Floats tops = splat(-kInfinity);
  Ints starts = {}, sound = splat(-1);
  logits.each([&](int first, Floats x) {
    starts = x > tops ? splat(first) : starts;
    tops = larger(x, tops);
    sound &= x < kInfinity;
  });
  const float top = lane_max(tops);
  return {top, -lane_max(tops == top ? -(starts + lane_numbers()) : splat(-INT32_MAX)), !any(~sound)};
}

// The sum of exp((logit - top) * sharpness) over the logits from `floor` up.
double mass(Logits logits, float top, float sharpness, float floor) {
  double total = 0;
  Floats sums = {};
  logits.each([&](int first, Floats x) {
    sums += x >= floor ? exp_of_negative((x - top) * sharpness) : Floats{};
    if (first % 1024) return;
    total += lane_sum(sums);  // a float that is near 1 would drop the many tiny terms
    sums = Floats{};
  });
  return total + lane_sum(sums);
}

// The floor that keeps the k largest logits and their ties, by bisection over the floats in their order.
float top_k_floor(Logits logits, float top, int k) {
  const auto flip = [](int32_t bits) { return bits < 0 ? bits ^ INT32_MAX : bits; };
  const auto value = [&](int64_t rank) { return Floats(splat(flip(int32_t(rank))))[0]; };
  int64_t low = flip(Ints(splat(kLowest))[0]), high = flip(Ints(splat(top))[0]);
  while (low < high) {
    const int64_t middle = low + (high - low + 1) / 2;
    const float floor = value(middle);
    Ints counts = {};
    logits.each([&](int, Floats x) { counts -= x >= floor; });
    const int count = lane_sum(counts);
    if (count == k) return floor;
    count > k ? low = middle : high = middle - 1;
  }
  return value(low);
}

double gumbel(NoiseKey key, int token) { return -log(-log1p(-(noise_bits(key, uint32_t(token)) + 0.5) * 0x1p-31)); }

// The argmax of logit * sharpness + gumbel() over the logits from `floor` up, which include the peak.
int gumbel_argmax(Logits logits, Peak peak, float sharpness, float floor, NoiseKey key) {
  int winner = peak.token;
  double best = gumbel(key, winner);
  logits.each([&](int first, Floats x) {
    // gumbel() is below -log(v), and a float's bits, read as a number, are a lower bound of its logarithm. So only the
    // few tokens that might lead need real logarithms.
    const Floats noise = to_floats(Ints(noise_bits(key, Words(lane_numbers() + first)))) + 0.5f;
    const Floats bound = fma(to_floats(Ints(noise)), splat(-0.693147181f * 0x1p-23f), splat(158 * 0.693147181f + 0.01f));
    const Ints hopeful = (x >= floor) & (fma(x - peak.logit, splat(sharpness), bound) >= float(best));
    if (!any(hopeful)) return;
    for (int lane = 0; lane < kLanes; ++lane) {
      if (!hopeful[lane]) continue;
      const double score = (double(x[lane]) - peak.logit) * sharpness + gumbel(key, first + lane);
      if (score > best) best = score, winner = first + lane;
    }
  });
  return winner;
}

int sample_token(Logits logits, Peak peak, const SampleRow& row) {
  if (!peak.sound || peak.logit == -kInfinity) return -1;
  if (!(row.temperature > 0)) return peak.token;
  const float sharpness = smaller(1 / row.temperature, __FLT_MAX__);
  float floor = row.top_k > 0 && row.top_k < logits.count ? top_k_floor(logits, peak.logit, row.top_k) : kLowest;
  const double nucleus = row.top_p < 1 ? row.top_p * mass(logits, peak.logit, sharpness, floor) : 0;
  if (row.min_p > 0) floor = larger(peak.logit + row.temperature * logf(smaller(row.min_p, 1.f)), floor);
  // If the winner is outside the nucleus, so is all that is no likelier: sample again, with the same noise, above it.
  for (;;) {
    const int token = gumbel_argmax(logits, peak, sharpness, floor, noise_key(row));
    if (!(row.top_p < 1) || logits.values[token] == peak.logit) return token;
    floor = nextafterf(logits.values[token], kInfinity);
    if (mass(logits, peak.logit, sharpness, floor) < nucleus) return token;
  }
}

bool penalized(const SampleRow& row) {
  return row.presence_penalty != 0 || row.frequency_penalty != 0 || row.repetition_penalty != 1;
}

// Applies the penalties, the bias and the mask. `out` may be the logits' own memory.
void adjust(const Sample& op, const SampleRow& row, Logits logits, float* out) {
  const uint32_t* counts = penalized(row) ? op.counts + int64_t(row.seq_index) * op.stride : nullptr;
  logits.each([&](int first, Floats x) {
    if (const Words seen = counts ? load<Words>(counts + first) : Words{}; any(seen != 0)) {
      const Floats times = to_floats(Ints(seen & ~kInPrompt));
      x = seen == 0 ? x : x > 0.f ? x / row.repetition_penalty : x * row.repetition_penalty;
      x = times > 0.f ? x - (times * row.frequency_penalty + row.presence_penalty) : x;
    }
    store(out + first, x);
  });
  for (int i = 0; i < row.bias_count; ++i) {
    const int32_t* pair = op.extras + row.bias_start + 2 * i;
    if (pair[0] >= 0 && pair[0] < logits.count) out[pair[0]] += load<float>(pair + 1);
  }
  const Words lane_bits = (Words{} + 1) << Words(lane_numbers());
  for (int first = 0; row.mask_start >= 0 && first < logits.count; first += kLanes) {
    const uint32_t allowed = uint32_t(op.extras[row.mask_start + first / 32]) >> first % 32;
    store(out + first, (allowed & lane_bits) != 0 ? load(out + first) : splat(-kInfinity));
  }
}

void list_likeliest(Logits logits, int wanted, SampledToken& out) {
  int listed = 0;
  logits.each([&](int first, Floats x) {
    if (listed == wanted && !any(x > out.top[wanted - 1].logprob)) return;
    for (int token = first; token < smaller(first + kLanes, logits.count); ++token) {
      const float logit = logits.values[token];
      if (listed == wanted && logit <= out.top[wanted - 1].logprob) continue;
      int place = listed < wanted ? listed++ : wanted - 1;
      for (; place > 0 && logit > out.top[place - 1].logprob; --place) out.top[place] = out.top[place - 1];
      out.top[place] = {token, logit};
    }
  });
  while (listed < wanted) out.top[listed++] = {-1, -kInfinity};
}

// `work` has room for a row of logits.
void sample_row(const Sample& op, const SampleRow& row, const float* raw, float* work, SampledToken& out) {
  out.token = -1;
  Logits logits{raw, op.vocab};
  const int usable = smaller(op.usable, op.vocab), wanted = smaller(row.top_logprobs, kMaxTopLogprobs);
  Peak peak = find_peak(logits);
  if (!peak.sound) return;
  if (op.softcap != 0) {
    logits.each([&](int first, Floats x) { store(work + first, soft_cap(x, op.softcap)); });
    logits.values = work;
    peak = find_peak(logits);
  }
  const float top = peak.logit, log_mass = wanted >= 0 ? log(mass(logits, top, 1, kLowest)) : 0;
  if (top == -kInfinity) return;
  logits.count = usable;
  if (wanted > 0) list_likeliest(logits, wanted, out);
  for (int i = 0; i < wanted; ++i) out.top[i].logprob = out.top[i].logprob - top - log_mass;

  if (row.seq_index < 0) {
    out.token = row.target < op.vocab ? row.target : -1;
  } else if (penalized(row) || row.bias_count > 0 || row.mask_start >= 0) {
    adjust(op, row, logits, work);
    out.token = sample_token({work, usable}, find_peak({work, usable}), row);
  } else {
    out.token = sample_token(logits, peak.token < usable ? peak : find_peak(logits), row);
  }
  if (wanted < 0 || out.token < 0) return;
  out.logprob = (op.softcap != 0 ? soft_cap(splat(raw[out.token]), op.softcap)[0] : raw[out.token]) - top - log_mass;
}

}  // namespace

void sample(const Sample& op, Scratch scratch) {
  float* work = scratch.take<float>(int64_t(op.rows) * op.stride);
  parallel_for(op.rows, [&](int index) {
    const SampleRow& row = op.row[index];
    const int64_t start = int64_t(index) * op.stride;
    if (row.seq_index >= 0 || row.target >= 0) sample_row(op, row, op.logits + start, work + start, op.out[index]);
  });
  for (int index = 0; index < op.rows; ++index) {
    const SampleRow& row = op.row[index];
    if (row.seq_index < 0) continue;
    const int token = op.out[index].token;
    op.last_tokens[row.seq_index] = larger(token, 0);
    if (token >= 0 && penalized(row)) ++op.counts[int64_t(row.seq_index) * op.stride + token];
  }
}

}  // namespace llmc
