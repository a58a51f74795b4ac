// Scores a token's experts, and chooses the best.
#include "router.h"

#include <algorithm>
#include <functional>

#include "vector_math.h"

namespace llmc {
namespace {

// A score and its index as one integer, which is larger for the better of any two. NaN has a place in that order too.
using Rank = uint64_t;
constexpr Rank kEligible = Rank(1) << 63;

Rank rank_of(float score, int index) {
  score += 0.f;  // -0 ties with 0
  const uint32_t bits = load<uint32_t>(&score);
  return kEligible | Rank(bits >> 31 ? ~bits : bits | 0x80000000u) << 16 | uint16_t(~index);
}

int index_of(Rank rank) { return uint16_t(~rank); }

void put_best_first(Rank* ranks, int count, int best) {
  std::partial_sort(ranks, ranks + best, ranks + count, std::greater<>());
}

// `scores` is padded to whole vectors.
void score_experts(const Router& router, const float* logits, float* scores) {
  const int count = router.experts;
  store(scores + (count - 1) / kLanes * kLanes, splat(-kInfinity));
  memcpy(scores, logits, count * sizeof(float));
  if (router.sigmoid) {
    for (int i = 0; i < count; i += kLanes) store(scores + i, sigmoid(load(scores + i)));
    return;
  }
  Floats tops = splat(-kInfinity), sums = {};
  for (int i = 0; i < count; i += kLanes) tops = larger(load(scores + i), tops);
  const float largest = lane_max(tops);
  for (int i = 0; i < count; i += kLanes) {
    const Floats share = exp_of_negative(load(scores + i) - largest);
    store(scores + i, share);
    sums += share;
  }
  const float sum = lane_sum(sums);
  for (int i = 0; i < count; i += kLanes) store(scores + i, load(scores + i) / sum);
}

// Puts the experts outside the best groups behind all others.
void demote_groups(const Router& router, const float* biased, Rank* experts) {
  const int size = router.experts / router.groups;
  Rank groups[kMaxExperts];
  for (int group = 0; group < router.groups; ++group) {
    float best = -kInfinity, second = -kInfinity;
    for (const float* score = biased + group * size; score < biased + (group + 1) * size; ++score) {
      second = larger(smaller(*score, best), second);
      best = larger(*score, best);
    }
    groups[group] = rank_of(size > 1 ? best + second : best, group);
  }
  put_best_first(groups, router.groups, router.top_groups);
  for (int place = router.top_groups; place < router.groups; ++place) {
    for (int i = 0; i < size; ++i) experts[index_of(groups[place]) * size + i] &= ~kEligible;
  }
}

void choose_experts(const Router& router, int token, Route* routes) {
  const float* logits = router.logits + int64_t(token) * router.stride;
  float scores[kMaxExperts], biased[kMaxExperts];
  score_experts(router, logits, scores);
  Rank ranks[kMaxExperts];
  for (int i = 0; i < router.experts; ++i) {
    biased[i] = router.score_bias ? scores[i] + router.score_bias[i] : scores[i];
    // The logits have the order of the scores, and still differ where those have rounded to 0 or 1.
    ranks[i] = rank_of(router.score_bias ? biased[i] : logits[i], i);
  }
  if (router.top_groups < router.groups) demote_groups(router, biased, ranks);
  put_best_first(ranks, router.experts, router.top_k);

  float sum = 1e-20f;  // as in transformers, for sigmoids that are all 0
  for (int k = 0; k < router.top_k; ++k) sum += scores[index_of(ranks[k])];
  const float factor = router.normalized ? router.scale / sum : router.scale;
  for (int k = 0; k < router.top_k; ++k) routes[k] = {index_of(ranks[k]), scores[index_of(ranks[k])] * factor};
  for (int k = 0; router.expert_scales && k < router.top_k; ++k)
    routes[k].weight *= router.expert_scales[routes[k].expert];
}

}  // namespace

float shared_weight(const Router& router, int token) {
  const float* logits = router.logits + int64_t(token) * router.stride;
  return router.shared_gated ? sigmoid(splat(logits[router.experts - router.last_is_shared]))[0] : 1;
}

void route_token(const Router& router, int token, Route* routes) {
  Router routed = router;
  if (router.last_is_shared) routes[--routed.top_k] = {--routed.experts, shared_weight(router, token)};
  choose_experts(routed, token, routes);
}

}  // namespace llmc
