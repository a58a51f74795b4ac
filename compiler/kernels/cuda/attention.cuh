// What the attention kernels share: QK norm and RoPE, appending to the paged KV cache, and masks.
//
// A row is one (new token, query head) of a KV head, so with GQA the heads that share keys share each MMA.
#pragma once

#include "kv_page.cuh"
#include "numbers.cuh"

namespace llmc::LLMC_STACK {

constexpr int kChunks = kCachedDim / 32;
constexpr int kParts = kCachedDim / 8;                 // a part is 8 dims of a head
constexpr int kPageEights = 2 * kPageTokens * kParts;  // one KV head's share of a page
constexpr int kDecodeRows = 64;                        // a sequence with more rows goes to prefill attention

void attention_decode(const Attention& op, bool append_kv, Scratch scratch);
void attention_prefill(const Attention& op);

__device__ __forceinline__ Eight* cached_page(const Attention& op, int page, int kv_head) {
  return static_cast<Eight*>(op.cache) + (int64_t(page) * op.kv_heads + kv_head) * kPageEights;
}

// Dims 8 * part onwards of one of qkv's heads, normed and rotated if it is a query or a key.
static __device__ __noinline__ Floats any_head_part(const Attention& op, int token, int head, int part) {
  const int dim = 8 * part, pairs = op.rope ? op.rope_pairs : 0;
  if (dim >= kHeadDim) return {};
  const Real* x = static_cast<const Real*>(op.qkv) + (int64_t(token) * (op.heads + 2 * op.kv_heads) + head) * kHeadDim;
  Floats out = load_floats(x + dim);
  if (head >= op.heads + op.kv_heads) return out;

  const Norm& norm = head < op.heads ? op.query_norm : op.key_norm;
  const float* table = op.rope + int64_t(token) * 2 * pairs;
  const bool whole = pairs % 8 == 0 && dim < 2 * pairs;  // all eight are rotated, and their partners lie together
  const int partner = dim < pairs ? dim + pairs : dim - pairs, angle = min(dim, partner);
  Floats other{}, cosine{}, sine{};
  if (whole)
    other = load_floats(x + partner), cosine = load<Floats>(table + angle), sine = load<Floats>(table + pairs + angle);

  float scale = 1;
  if (norm.weight) {
    float squares = 0;
    for (int first = 0; first < kHeadDim; first += 8) {
      const Floats values = load_floats(x + first);
#pragma unroll
      for (int i = 0; i < 8; ++i) squares += values.at[i] * values.at[i];
    }
    scale = rsqrtf(squares / kHeadDim + norm.eps);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      out.at[i] *= scale * norm.weight[dim + i];
      if (whole) other.at[i] *= scale * norm.weight[partner + i];
    }
  }
  if (whole) {
#pragma unroll
    for (int i = 0; i < 8; ++i)
      out.at[i] = out.at[i] * cosine.at[i] + (dim < pairs ? -1 : 1) * other.at[i] * sine.at[i];
  } else if (dim < 2 * pairs) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int own = dim + i, mate = own < pairs ? own + pairs : own - pairs;
      if (own >= 2 * pairs) break;
      const float value = float(x[mate]) * (norm.weight ? scale * norm.weight[mate] : 1.f);
      out.at[i] = out.at[i] * table[min(own, mate)] + (own < pairs ? -value : value) * table[pairs + min(own, mate)];
    }
  }
  return out;
}

// Most models have full RoPE and no QK norm. That case has no branch, so its loads are issued together.
__device__ __forceinline__ bool rope_only(const Attention& op) {
  return kHeadDim == kCachedDim && op.rope && 2 * op.rope_pairs == kHeadDim && !op.query_norm.weight &&
         !op.key_norm.weight;
}

__device__ __forceinline__ Floats rotated_head_part(const Attention& op, int token, int head, int part) {
  constexpr int kPairs = kCachedDim / 2;
  const int dim = 8 * part;
  const Real* x = static_cast<const Real*>(op.qkv) + (int64_t(token) * (op.heads + 2 * op.kv_heads) + head) * kHeadDim;
  const float* table = op.rope + int64_t(token) * kHeadDim + dim % kPairs;
  Floats out = load_floats(x + dim);
  const Floats other = load_floats(x + (dim + kPairs) % kHeadDim), cosine = load<Floats>(table),
               sine = load<Floats>(table + kPairs);
  const bool value = head >= op.heads + op.kv_heads;
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const float rotated = out.at[i] * cosine.at[i] + (dim < kPairs ? -other.at[i] : other.at[i]) * sine.at[i];
    out.at[i] = value ? out.at[i] : rotated;
  }
  return out;
}

// With a QK norm, a head's parts can add up their squares by shuffles if neighbouring lanes hold them, in order.
__device__ __forceinline__ bool norms_by_shuffle(const Attention& op) {
  return kHeadDim == kCachedDim && 32 % kParts == 0 && op.rope && op.rope_pairs % 8 == 0 && op.query_norm.weight &&
         op.key_norm.weight;
}

__device__ __forceinline__ Floats shuffled_head_part(const Attention& op, int token, int head, int part) {
  const int dim = 8 * part, pairs = op.rope_pairs;
  const bool value = head >= op.heads + op.kv_heads, turns = dim < 2 * pairs;
  const int partner = dim < pairs ? dim + pairs : dim - pairs, angle = turns ? min(dim, partner) : 0;
  const Real* x = static_cast<const Real*>(op.qkv) + (int64_t(token) * (op.heads + 2 * op.kv_heads) + head) * kHeadDim;
  const float* table = op.rope + int64_t(token) * 2 * pairs + angle;
  const Norm& norm = head < op.heads ? op.query_norm : op.key_norm;
  Floats out = load_floats(x + dim);
  const Floats gamma = load<Floats>(norm.weight + dim), cosine = load<Floats>(table),
               sine = load<Floats>(table + pairs);
  const unsigned first_lane = threadIdx.x % 32 / kParts * kParts, lanes = ~0u >> (32 - kParts) % 32 << first_lane;
  float squares = 0;
#pragma unroll
  for (int i = 0; i < 8; ++i) squares += out.at[i] * out.at[i];
#pragma unroll
  for (int distance = kParts / 2; distance; distance /= 2) squares += __shfl_xor_sync(lanes, squares, distance);
  const float scale = rsqrtf(squares / kHeadDim + norm.eps);
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const float own = out.at[i] * scale * gamma.at[i], other = __shfl_sync(lanes, own, first_lane + partner / 8);
    if (!value) out.at[i] = turns ? own * cosine.at[i] + (dim < pairs ? -other : other) * sine.at[i] : own;
  }
  return out;
}

__device__ __forceinline__ Floats head_part(const Attention& op, int token, int head, int part) {
  return rope_only(op) ? rotated_head_part(op, token, head, part) : any_head_part(op, token, head, part);
}

// The index in qkv of a KV head's key, or of its value.
__device__ __forceinline__ int cached_head(const Attention& op, int kv_head, bool key) {
  return op.heads + (key ? 0 : op.kv_heads) + kv_head;
}

// Caches a part of a token's key or value.
__device__ __forceinline__ void write_cache(const Attention& op, int slot, int kv_head, bool key, int part,
                                            Floats values) {
  const int place = slot % kPageTokens;
  // Masked values are multiplied by 0, so one that is not finite would spoil the page for its next owner.
#pragma unroll
  for (int i = 0; i < 8; ++i) values.at[i] = fmaxf(-kLargest, fminf(values.at[i], kLargest));
  Real* page = reinterpret_cast<Real*>(cached_page(op, slot / kPageTokens, kv_head));
  if (key) return store(page + key_offset(kCachedDim, place, 8 * part), narrowed(values));
#pragma unroll
  for (int i = 0; i < 8; ++i) page[value_offset(kCachedDim, place, i) + 8 * part * kPageTokens] = Real(values.at[i]);
}

// A query row's token and head. Rows beyond the sequence's last are clamped to it.
struct Row {
  int token, head;

  __device__ __forceinline__ Row(const Attention& op, const Sequence& sequence, int kv_head, int row) {
    const int group = op.heads / op.kv_heads;
    row = min(row, sequence.count * group - 1);
    token = sequence.first_token + row / group;
    head = kv_head * group + row % group;
  }
  __device__ __forceinline__ Real* output(const Attention& op) const {
    return static_cast<Real*>(op.out) + (int64_t(token) * op.heads + head) * kHeadDim;
  }
};

// The attention mask of one token: the KV indices from `first` to `last`, except those that its tree hides.
struct Mask {
  int first, last, first_new;
  uint64_t hidden;

  __device__ __forceinline__ Mask(const Attention& op, const Sequence& sequence, int token)
      : first(op.window ? op.batch.positions[token] - op.window + 1 : 0),
        last(kCausal ? sequence.length - sequence.count + token - sequence.first_token : sequence.length - 1),
        first_new(sequence.length - sequence.count),
        hidden(op.batch.tree_masks[token]) {}

  __device__ __forceinline__ bool in_range(int index) const { return index >= first && index <= last; }
  __device__ __forceinline__ bool tree_hides(int index) const {
    const unsigned fresh = index - first_new;
    return fresh < 64 && hidden >> fresh & 1;
  }
  __device__ __forceinline__ bool sees_all(int begin, int end) const {
    return begin >= first && end <= (hidden ? first_new : last + 1);
  }
};

// The first page that a token, or any after it, may see. A tree's positions lag its indices by less than 64.
__device__ __forceinline__ int first_page_seen(const Attention& op, const Sequence& sequence, int token) {
  const int index = sequence.length - sequence.count + token - sequence.first_token;
  const int position = max(sequence.length - sequence.count, index - 63);
  return op.window ? max(0, position - op.window + 1) / kPageTokens : 0;
}

}  // namespace llmc::LLMC_STACK
