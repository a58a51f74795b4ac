// What the attention kernels share: QK norm and RoPE, appending to the paged KV cache, and masks.
//
// A row is one (new token, query head) of a KV head, so with GQA the heads that share keys share each MMA.
#pragma once

#include "attention_fp8.cuh"
#include "kv_page.cuh"

namespace llmc::LLMC_STACK {

constexpr int kChunks = kCachedDim / 32;
constexpr int kParts = kCachedDim / 8;                 // a part is 8 dims of a head
constexpr int kPageValues = kPageTokens * kCachedDim;  // elements of one KV head's keys in a page, or of its values
constexpr int kPageBytes = kPageHalves * kPageValues * sizeof(Cached);
constexpr int kDecodeRows = kLatent ? 128 : 64;  // a sequence with more rows goes to prefill attention
constexpr bool kWide = kCachedDim > 256;  // a row's results do not fit one warp's registers, so several share its dims

void attention_decode(const Attention& op, bool append_kv, Scratch scratch);
// Hopper's, for many sequences. It does nothing and returns false if it cannot take the step.
bool attention_decode_tma(const Attention& op, bool append_kv, Scratch scratch);
void attention_prefill(const Attention& op, Scratch scratch);

__device__ __forceinline__ Cached* cached_page(const Attention& op, int page, int kv_head) {
  return static_cast<Cached*>(op.cache) + (int64_t(page) * op.kv_heads + kv_head) * (kPageHalves * kPageValues);
}

__device__ __forceinline__ const Real* head_of(const Attention& op, int token, int head) {
  return static_cast<const Real*>(op.qkv) + head_start(op, token, head);
}

__device__ __forceinline__ bool is_normed(const Attention& op, int head) {
  return head < op.heads                 ? bool(op.query_norm.weight)
         : head < op.heads + op.kv_heads ? bool(op.key_norm.weight)
                                         : op.value_norm;
}

// What its norm multiplies a head by, before the weights. Each aligned group of `Lanes` lanes has one head.
template <int Lanes>
__device__ __forceinline__ float inverse_rms(const Attention& op, int token, int head) {
  const Real* x = head_of(op, token, head);
  const int end = is_normed(op, head) ? kValueDim : 0;
  float squares = 0;
#pragma unroll 4
  for (int first = threadIdx.x % Lanes * 8; first < end; first += 8 * Lanes) {
    const Floats values = load_floats(x + first);
#pragma unroll
    for (int i = 0; i < 8; ++i) squares += values.at[i] * values.at[i];
  }
  return rsqrtf(warp_sum<Lanes>(squares) / kValueDim + (head < op.heads ? op.query_norm : op.key_norm).eps);
}

// Dims 8 * part onwards of one of qkv's heads, normed, and rotated if it is a query or a key. `scale` is the head's
// inverse_rms(), or 0 to have this thread work that out alone.
static __device__ __noinline__ Floats any_head_part(const Attention& op, int token, int head, int part,
                                                    float scale = 0) {
  if (8 * part >= kHeadDim) return {};
  const Real* x = head_of(op, token, head) + kFirstRotated;
  const bool value = head >= op.heads + op.kv_heads;
  const int dim = 8 * part - kFirstRotated, pairs = op.rope && !value && dim >= 0 ? op.rope_pairs : 0;
  Floats out = load_floats(x + dim);

  const float* table = op.rope + int64_t(token) * 2 * pairs;
  const bool turns = dim >= 0 && dim < 2 * pairs;
  const bool whole = turns && pairs % 8 == 0;  // all eight are rotated, and their partners lie together
  const int partner = dim < pairs ? dim + pairs : dim - pairs, angle = min(dim, partner);
  Floats other{}, cosine{}, sine{};
  if (whole)
    other = load_floats(x + partner), cosine = load<Floats>(table + angle), sine = load<Floats>(table + pairs + angle);

  const bool normed = is_normed(op, head) && 8 * part < kValueDim;  // a latent's rotated dims are not
  const float* weight = (head < op.heads ? op.query_norm : op.key_norm).weight;
  if (normed) {
    if (scale == 0) scale = inverse_rms<1>(op, token, head);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      out.at[i] *= value ? scale : scale * weight[8 * part + i];
      if (whole) other.at[i] *= scale * weight[partner + i];
    }
  }
  if (whole) {
#pragma unroll
    for (int i = 0; i < 8; ++i)
      out.at[i] = out.at[i] * cosine.at[i] + (dim < pairs ? -1 : 1) * other.at[i] * sine.at[i];
  } else if (turns) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int own = dim + i, mate = own < pairs ? own + pairs : own - pairs;
      if (own >= 2 * pairs) break;
      const float mates = float(x[mate]) * (normed ? scale * weight[mate] : 1.f);
      out.at[i] = out.at[i] * table[min(own, mate)] + (own < pairs ? -mates : mates) * table[pairs + min(own, mate)];
    }
  }
  return out;
}

// Most models have full RoPE and no QK norm. That case has no branch, so its loads are issued together.
__device__ __forceinline__ bool rope_only(const Attention& op) {
  return !kLatent && kHeadDim == kCachedDim && op.rope && 2 * op.rope_pairs == kHeadDim && !op.query_norm.weight &&
         !op.key_norm.weight && !op.value_norm;
}

__device__ __forceinline__ Floats rotated_head_part(const Attention& op, int token, int head, int part) {
  constexpr int kPairs = kCachedDim / 2;
  const int dim = 8 * part;
  const Real* x = head_of(op, token, head);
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

// With a QK norm, a head's parts can add up their squares by shuffles if neighbouring lanes hold them, in order. A wide
// head takes two warps, and each gets the other's half along with RoPE's partners.
__device__ __forceinline__ bool norms_by_shuffle(const Attention& op) {
  const bool fits = kWide ? 2 * op.rope_pairs == kHeadDim : 32 % kParts == 0 && op.rope_pairs % 8 == 0;
  return !kLatent && kHeadDim == kCachedDim && op.rope && fits && op.query_norm.weight &&
         (op.key_norm.weight || op.kv_source == kCached);
}

__device__ __forceinline__ Floats shuffled_head_part(const Attention& op, int token, int head, int part) {
  const int dim = 8 * part, pairs = op.rope_pairs;
  const bool value = head >= op.heads + op.kv_heads, turns = dim < 2 * pairs;
  const int partner = dim < pairs ? dim + pairs : dim - pairs, angle = turns ? min(dim, partner) : 0;
  const Real* x = head_of(op, token, head);
  const float* table = op.rope + int64_t(token) * 2 * pairs + angle;
  const Norm& norm = head < op.heads ? op.query_norm : op.key_norm;
  Floats out = load_floats(x + dim);
  const Floats gamma = load<Floats>(norm.weight + dim), cosine = load<Floats>(table),
               sine = load<Floats>(table + pairs);
  Floats far{}, far_gamma{};
  if (kWide) far = load_floats(x + partner), far_gamma = load<Floats>(norm.weight + partner);
  constexpr int kLanes = std::min(kParts, 32);
  const unsigned first_lane = threadIdx.x % 32 / kLanes * kLanes, lanes = ~0u >> (32 - kLanes) << first_lane;
  float squares = 0;
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    squares += out.at[i] * out.at[i];
    if (kWide) squares += far.at[i] * far.at[i];
  }
#pragma unroll
  for (int distance = kLanes / 2; distance; distance /= 2) squares += __shfl_xor_sync(lanes, squares, distance);
  const float scale = value && !op.value_norm ? 1 : rsqrtf(squares / kHeadDim + norm.eps);
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const float scaled = out.at[i] * scale, own = scaled * gamma.at[i];
    const float other = kWide ? far.at[i] * scale * far_gamma.at[i] : __shfl_sync(lanes, own, first_lane + partner / 8);
    out.at[i] = value ? scaled : turns ? own * cosine.at[i] + (dim < pairs ? -other : other) * sine.at[i] : own;
  }
  return out;
}

__device__ __forceinline__ Floats head_part(const Attention& op, int token, int head, int part, float scale = 0) {
  return rope_only(op) ? rotated_head_part(op, token, head, part) : any_head_part(op, token, head, part, scale);
}

// The index in qkv of a KV head's key, or of its value.
__device__ __forceinline__ int cached_head(const Attention& op, int kv_head, bool key) {
  return op.heads + (key ? 0 : op.kv_heads) + kv_head;
}

// Writes a part of the key or value of the token at this place in a page.
__device__ __forceinline__ void write_page(Cached* page, int place, bool key, int part, Floats values) {
  const CachedEight rounded = rounded_for_cache(values);
  if (key) {
    Cached* to = page + key_offset(kCachedDim, place, 8 * part);
    return store_cached_eight(to, rounded);
  }
  struct Elements {
    Cached at[8];
  };
  const Elements elements = bits_as<Elements>(rounded);
#pragma unroll
  for (int i = 0; i < 8; ++i) page[value_offset(kCachedDim, place, i) + 8 * part * kPageTokens] = elements.at[i];
}

__device__ __forceinline__ void write_cache(const Attention& op, int slot, int kv_head, bool key, int part,
                                            Floats values) {
  write_page(cached_page(op, slot / kPageTokens, kv_head), slot % kPageTokens, key, part, values);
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
    return static_cast<Real*>(op.out) + (int64_t(token) * op.heads + head) * kValueDim;
  }
};

// How many rows the sequence has in the tile from `first_row`; not positive if none, or if prefill attention takes it.
__device__ __forceinline__ int rows_from(const Attention& op, const Sequence& sequence, int first_row) {
  const int rows = sequence.count * (op.heads / op.kv_heads);
  return rows > kDecodeRows ? 0 : min(16, rows - first_row);
}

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
