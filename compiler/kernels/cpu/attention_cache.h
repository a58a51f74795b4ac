// The KV cache's layout, and how a step's tokens enter it.
//
// One head's page is its keys as [kCachedDim][16 tokens], then its values as [16 tokens][kCachedDim]. Scores thus have
// a lane for each key and outputs a lane for each dimension, and neither sums across lanes. A latent cache has only the
// keys, from which transpose_values() makes the values when they are needed.
#pragma once

#include "norm.h"

namespace llmc::LLMC_STACK {

constexpr int kPageValues = kPageTokens * kCachedDim;  // where a page's values start

using Cached = std::conditional_t<kFp8Cache, uint8_t, Stored>;
constexpr float kCachedUnit = kFp8Cache ? 256 : 1;  // what load_cached() gives must still be multiplied by this

LLMC_ALWAYS Floats load_cached(const Cached* from) { return kFp8Cache ? load_fp8(from) : load_stored(from); }

// Rounds to the nearest E4M3 float, ties to even. What is too large, and NaN, becomes 448.
LLMC_ALWAYS void store_fp8(void* to, Floats value) {
  typedef uint8_t Fp8s __attribute__((vector_size(kLanes)));
  const Words size = smaller(Words(value) & 0x7fffffff, Words(splat(448.f)));
  const Words normal = (size - (120 << 23) + 0x7ffff + (size >> 20 & 1)) >> 20;
  const Words subnormal = Words(Floats(size) + 0x1p14f) - Words(splat(0x1p14f));  // floats near 2^14 are 2^-9 apart
  store(to, __builtin_convertvector((size < (121 << 23) ? subnormal : normal) | (Words(value) >> 24 & 0x80), Fp8s));
}

static inline void store_head(Cached* to, const float* head) {
  for (int i = 0; i < kCachedDim; i += kLanes) {
    kFp8Cache ? store_fp8(to + i, load(head + i)) : store_stored(reinterpret_cast<Stored*>(to + i), load(head + i));
  }
}

static inline Cached* page_of(const Attention& op, int page, int kv_head) {
  return static_cast<Cached*>(op.cache) + (int64_t(page) * op.kv_heads + kv_head) * kPageHalves * kPageValues;
}

static inline void copy_cached_token(const Cached* from, int from_place, Cached* to, int to_place) {
  for (int i = 0; i < kHeadDim; ++i) to[i * kPageTokens + to_place] = from[i * kPageTokens + from_place];
  if (kLatent) return;
  memcpy(to + kPageValues + to_place * kCachedDim, from + kPageValues + from_place * kCachedDim,
         kCachedDim * sizeof(Cached));
}

// Lays out a latent page's keys as values. Interleaving the halves of a square of 16 four times transposes it.
static inline void transpose_values(const Cached* keys, Cached* values) {
  constexpr int kSquare = kPageTokens * kPageTokens;
  const auto interleave = [](const Cached* __restrict from, Cached* __restrict to) {
    for (int i = 0; i < kSquare / 2; ++i) to[2 * i] = from[i], to[2 * i + 1] = from[kSquare / 2 + i];
  };
  for (int dim = 0; dim < kCachedValueDim; dim += kPageTokens) {
    alignas(kCacheLine) Cached odd[kSquare], even[kSquare];
    interleave(keys + dim * kPageTokens, odd), interleave(odd, even), interleave(even, odd), interleave(odd, even);
    for (int token = 0; token < kPageTokens; ++token) {
      memcpy(values + token * kCachedDim + dim, even + token * kPageTokens, kPageTokens * sizeof(Cached));
    }
  }
}

// One head of `qkv`, normed, rotated by `rope` unless that is null, and padded with zeros.
static inline void read_head(const Attention& op, int token, int head, const Norm& norm, const float* rope,
                             float* __restrict out) {
  const float* x = static_cast<const float*>(op.qkv) + head_start(op, token, head);
  float normed[kHeadDim];
  if (norm.weight) {
    normalize_row(x, kValueDim, norm, normed);
    memcpy(normed + kValueDim, x + kValueDim, (kHeadDim - kValueDim) * sizeof(float));
    x = normed;
  }
  for (int i = 0; i < kCachedDim; i += kLanes)
    store(out + i, i < kHeadDim ? load_first(x + i, kHeadDim - i) : Floats{});
  if (!rope) return;
  x += kFirstRotated, out += kFirstRotated;
  const int pairs = op.rope_pairs;
  const auto rotate = [&](int i, auto lanes) {
    using V = decltype(lanes);
    const V cosine = load<V>(rope + i), sine = load<V>(rope + pairs + i), a = load<V>(x + i),
            b = load<V>(x + pairs + i);
    store(out + i, a * cosine - b * sine);
    store(out + pairs + i, b * cosine + a * sine);
  };
  int i = 0;
  for (; i + kLanes <= pairs; i += kLanes) rotate(i, Floats{});
  for (; i < pairs; ++i) rotate(i, 0.f);
}

// An RMS norm with no weight, of a head that is padded with zeros.
static inline void norm_value(float* head, float eps) {
  Floats squares = {};
  for (int i = 0; i < kCachedDim; i += kLanes) squares = fma(load(head + i), load(head + i), squares);
  const float factor = 1 / __builtin_sqrtf(lane_sum(squares) / kHeadDim + eps);
  for (int i = 0; i < kCachedDim; i += kLanes) store(head + i, load(head + i) * factor);
}

// Caches a token's key and value, and leaves the scaled queries that share them in `queries` [group][kCachedDim].
static inline void enter_token(const Attention& op, int token, int kv_head, float* queries) {
  const int group = op.heads / op.kv_heads, slot = op.kv_source == kCached ? -1 : op.batch.slots[token];
  const float* rope = op.rope ? op.rope + int64_t(token) * 2 * op.rope_pairs : nullptr;
  for (int member = 0; member < group; ++member, queries += kCachedDim) {
    read_head(op, token, kv_head * group + member, op.query_norm, rope, queries);
    for (int i = 0; i < kCachedDim; i += kLanes) store(queries + i, load(queries + i) * (op.scale * kCachedUnit));
  }
  if (slot < 0) {  // no sequence may cover it, and what follows should not compute on garbage
    float* out = static_cast<float*>(op.out) + (int64_t(token) * op.heads + kv_head * group) * kValueDim;
    memset(out, 0, group * kValueDim * sizeof(float));
    return;
  }
  Cached* page = page_of(op, slot / kPageTokens, kv_head);
  const int place = slot % kPageTokens;
  alignas(kCacheLine) float head[kCachedDim];
  alignas(kCacheLine) Cached key[kCachedDim];
  read_head(op, token, op.heads + kv_head, op.key_norm, rope, head);
  store_head(key, head);
  for (int i = 0; i < kHeadDim; ++i) page[i * kPageTokens + place] = key[i];
  if (kLatent) return;
  read_head(op, token, op.heads + op.kv_heads + kv_head, Norm{}, nullptr, head);
  if (op.value_norm) norm_value(head, op.key_norm.eps);
  store_head(page + kPageValues + place * kCachedDim, head);
}

}  // namespace llmc::LLMC_STACK
