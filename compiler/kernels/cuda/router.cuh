// How a warp chooses one token's experts. signatures.py gives the rules, under ROUTER.
#pragma once

#include "device.cuh"

namespace llmc {

struct alignas(8) Choice {
  int expert;
  float weight;
};

__device__ __forceinline__ float sigmoid(float x) { return __fdividef(1, 1 + __expf(-x)); }

__device__ __forceinline__ unsigned warp_max(unsigned value) {
#if LLMC_SM >= 80
  return __reduce_max_sync(~0u, value);
#else
  for (int distance = 16; distance; distance /= 2) value = max(value, __shfl_xor_sync(~0u, value, distance));
  return value;
#endif
}

// A key is an integer that sorts as its float does. These two sort below all numbers.
constexpr unsigned kAbsent = 0, kLastResort = 1;

__device__ __forceinline__ unsigned key_of(float value) {
  const unsigned bits = __float_as_uint(value + 0.f);  // -0 becomes 0
  return isnan(value) ? kLastResort : bits >> 31 ? ~bits : bits | 1u << 31;
}
__device__ __forceinline__ float value_of(unsigned key) { return __uint_as_float(key >> 31 ? key ^ 1u << 31 : ~key); }

// A warp's keys. Lane l has those with the indices l, l + 32, and so on.
template <int N>
struct Keys {
  unsigned at[N];

  __device__ __forceinline__ unsigned largest() const {
    unsigned own = kAbsent;
#pragma unroll
    for (int i = 0; i < N; ++i) own = max(own, at[i]);
    return warp_max(own);
  }

  // Removes the first of the largest keys, and gives its index.
  __device__ __forceinline__ int pop() {
    const unsigned best = largest(), lane = threadIdx.x % 32;
    unsigned own = ~0u;
#pragma unroll
    for (int i = N - 1; i >= 0; --i) own = at[i] == best ? 32 * i + lane : own;
    const unsigned index = ~warp_max(~own);
#pragma unroll
    for (int i = 0; i < N; ++i) at[i] = 32 * i + lane == index ? kAbsent : at[i];
    return index;
  }
};

// Makes the experts outside the best groups a last resort.
template <int N>
__device__ __forceinline__ void keep_top_groups(const Router& router, Keys<N>& keys) {
  const int lane = threadIdx.x % 32, size = router.experts / router.groups;
  Keys<1> groups{kAbsent};
#pragma unroll 1
  for (int group = 0; group < router.groups; ++group) {
    Keys<N> members;
#pragma unroll
    for (int i = 0; i < N; ++i) members.at[i] = unsigned(32 * i + lane - group * size) < size ? keys.at[i] : kAbsent;
    const float best = value_of(members.largest());
    members.pop();
    const float second = size > 1 ? value_of(members.largest()) : 0;
    if (lane == group) groups.at[0] = key_of(best + second);
  }
#pragma unroll 1
  for (int i = 0; i < router.top_groups; ++i) groups.pop();
  for (unsigned left = __ballot_sync(~0u, groups.at[0] != kAbsent); left; left &= left - 1) {
    const int first = (__ffs(left) - 1) * size;
#pragma unroll
    for (int i = 0; i < N; ++i) keys.at[i] = unsigned(32 * i + lane - first) < size ? kLastResort : keys.at[i];
  }
}

// For up to 32 * N experts.
template <int N>
__device__ __forceinline__ Choice route_among(const Router& router, int token) {
  const int lane = threadIdx.x % 32;
  float scores[N];
  Keys<N> keys;
#pragma unroll
  for (int i = 0; i < N; ++i) {
    const int expert = min(32 * i + lane, router.experts - 1);
    scores[i] = __ldcg(router.logits + int64_t(token) * router.stride + expert);  // see pdl_wait_then_launch()
  }
  if (router.score_bias && 8 * lane < router.experts) prefetch_l1(router.score_bias + 8 * lane);
#pragma unroll
  for (int i = 0; i < N; ++i) keys.at[i] = 32 * i + lane < router.experts ? key_of(scores[i]) : kAbsent;

  const float largest = value_of(keys.largest());
  float sum = 0;
#pragma unroll
  for (int i = 0; i < N; ++i) {
    scores[i] = keys.at[i] == kAbsent ? 0 : router.sigmoid ? sigmoid(scores[i]) : __expf(scores[i] - largest);
    sum += scores[i];
  }
  const bool grouped = router.top_groups < router.groups, by_score = router.score_bias || grouped;
  // Otherwise the logits give the order, and normalizing cancels the softmax's denominator.
  if (by_score || !router.normalized) {
    const float share = router.sigmoid ? 1 : 1 / warp_sum<32>(sum);
#pragma unroll
    for (int i = 0; i < N; ++i) {
      scores[i] *= share;
      if (!by_score || keys.at[i] == kAbsent) continue;
      keys.at[i] = key_of(scores[i] + (router.score_bias ? router.score_bias[32 * i + lane] : 0));
    }
    if (grouped) keep_top_groups(router, keys);
  }

  Choice own{};
#pragma unroll 1
  for (int slot = 0; slot < router.top_k; ++slot) {
    const int expert = keys.pop();
    if (slot == lane) own.expert = expert;
  }
#pragma unroll
  for (int i = 0; i < N; ++i) {
    const float score = __shfl_sync(~0u, scores[i], own.expert % 32);
    if (own.expert / 32 == i && lane < router.top_k) own.weight = score;
  }
  own.weight *= router.normalized ? __fdividef(router.scale, warp_sum<32>(own.weight) + 1e-20f) : router.scale;
  if (router.expert_scales) own.weight *= router.expert_scales[own.expert];
  return own;
}

__device__ __forceinline__ float shared_logit(const Router& router, int token) {
  return __ldcg(router.logits + int64_t(token) * router.stride + (router.experts - router.last_is_shared));
}

// The whole warp takes part, and lane j gets the token's j-th choice.
__device__ __forceinline__ Choice route(const Router& router, int token) {
  static_assert(kMaxTopK <= 32);
  Router routed = router;
  routed.experts -= router.last_is_shared, routed.top_k -= router.last_is_shared;
  const float logit = router.shared_gated ? shared_logit(router, token) : 0;  // read along with the others
  const Choice choice = routed.experts <= 128   ? route_among<4>(routed, token)
                        : routed.experts <= 256 ? route_among<8>(routed, token)
                                                : route_among<kMaxExperts / 32>(routed, token);
  if (!router.last_is_shared || threadIdx.x % 32 != routed.top_k) return choice;
  return {routed.experts, router.shared_gated ? sigmoid(logit) : 1};
}

}  // namespace llmc
