// A few queries' attention to one segment of keys.
//
// Segments start at multiples of 128 in a sequence. Each gets a softmax of its own, and these are merged from first to
// last. A key that a query does not see adds an exact 0, so the result does not depend on which queries run together.
#pragma once

#include <utility>

#include "attention_cache.h"
#include "vector_math.h"

namespace llmc::LLMC_STACK {

constexpr int kSegmentPages = 8;
constexpr int kSegmentKeys = kSegmentPages * kPageTokens;
constexpr int kTileRows = kLanes == 4 ? 4 : 6;  // queries that share each load of a key or value

// A softmax over some of the keys, not yet divided by its sum.
struct alignas(kCacheLine) Partial {
  float values[kCachedValueDim];
  float largest, sum;  // of the scores, and of exp(score - largest); the sum is 0 if no key was seen
};

static inline void merge(Partial& into, const Partial& next) {
  if (next.sum == 0) return;
  if (into.sum == 0) {
    into = next;
    return;
  }
  const Floats shrink = exp_of_negative(minus_size(splat(into.largest - next.largest))), one = splat(1.f);
  const bool rises = next.largest > into.largest;
  const Floats old_share = rises ? shrink : one, new_share = rises ? one : shrink;
  for (int i = 0; i < kCachedValueDim; i += kLanes) {
    store(into.values + i, fma(load(next.values + i), new_share, load(into.values + i) * old_share));
  }
  into.sum = into.sum * old_share[0] + next.sum * new_share[0];
  if (rises) into.largest = next.largest;
}

// The keys from `begin` up to `end`.
struct KeyRange {
  int begin, end;
};

struct Segment {
  // Its pages and then the next segment's, which are only prefetched. All can be read, also beyond the last key.
  const Cached* pages[2 * kSegmentPages];
  const Cached* values[kSegmentPages];  // of its own pages
  const float* queries;                 // [rows][kCachedDim]
  KeyRange seen[kTileRows];             // by each row, counted from the segment's start; may be empty
  KeyRange keys;                        // seen by any row; not empty
  float softcap;
  Partial* out;  // [rows]
};

using Scores = float[kSegmentKeys];

// Scores kVectors * kLanes keys from `first` on, and fetches their values.
template <int kRows, int kVectors>
LLMC_ALWAYS void score_keys(const Segment& segment, int first, Scores* scores) {
  const Cached* keys[kVectors];
  LLMC_UNROLL for (int v = 0; v < kVectors; ++v) {
    const unsigned key = first + v * kLanes;
    keys[v] = segment.pages[key / kPageTokens] + key % kPageTokens;
  }
  Floats sums[kRows][kVectors] = {};
  const float* queries = segment.queries;
  constexpr int kLineDims = kCacheLine / (kPageTokens * sizeof(Cached));
  for (int line = 0; line < kHeadDim; line += kLineDims) {
    LLMC_UNROLL for (int v = 0; v < kVectors; v += kPageTokens / kLanes) {
      if (!kLatent) __builtin_prefetch(keys[v] + kPageValues + line * kPageTokens, 0, 2);
    }
    LLMC_UNROLL for (int i = 0; i < kLineDims; ++i) {
      Floats key[kVectors];
      LLMC_UNROLL for (int v = 0; v < kVectors; ++v) key[v] = load_cached(keys[v] + (line + i) * kPageTokens);
      LLMC_UNROLL for (int r = 0; r < kRows; ++r) {
        const Floats query = splat(queries[r * kCachedDim + line + i]);
        LLMC_UNROLL for (int v = 0; v < kVectors; ++v) sums[r][v] = fma(key[v], query, sums[r][v]);
      }
    }
  }
  LLMC_UNROLL for (int r = 0; r < kRows; ++r) {
    LLMC_UNROLL for (int v = 0; v < kVectors; ++v) store(scores[r] + first + v * kLanes, sums[r][v]);
  }
}

// Turns a row's scores into exp(score - largest). Unseen keys, which may hold anything, get 0.
static inline void weigh_keys(const Segment& segment, KeyRange seen, Scores& scores, Partial& out) {
  const int begin = segment.keys.begin / kLanes * kLanes, end = segment.keys.end;
  Floats tops = splat(-kInfinity);
  for (int i = begin; i < end; i += kLanes) {
    Floats score = load(scores + i);
    if (segment.softcap != 0) score = soft_cap(score, segment.softcap);
    if (i < seen.begin || i + kLanes > seen.end) {
      const Ints key = lane_numbers() + i;
      score = (key >= seen.begin) & (key < seen.end) ? score : splat(-kInfinity);
    }
    store(scores + i, score);
    tops = larger(score, tops);
  }
  const float largest = larger(lane_max(tops), -__FLT_MAX__);
  Floats sums = {};
  for (int i = begin; i < end; i += kLanes) {
    const Floats weight = exp_of_negative(load(scores + i) - largest);
    store(scores + i, weight);
    sums += weight;
  }
  out.largest = largest;
  out.sum = lane_sum(sums);
}

// Sums kVectors * kLanes dimensions of the values from `first` on, and fetches the next segment's keys.
template <int kRows, int kVectors>
LLMC_ALWAYS void sum_values(const Segment& segment, int first, const Scores* weights) {
  Floats sums[kRows][kVectors] = {};
  for (int key = segment.keys.begin; key < segment.keys.end;) {
    const int page = key / kPageTokens, end = smaller(segment.keys.end, (page + 1) * kPageTokens);
    const int offset = key % kPageTokens * kCachedDim + first;
    const Cached *values = segment.values[page] + offset, *ahead = segment.pages[kSegmentPages + page] + offset;
    for (; key < end; ++key, values += kCachedDim, ahead += kCachedDim) {
      LLMC_UNROLL for (int i = 0; i < kVectors * kLanes; i += kCacheLine / sizeof(Cached)) {
        __builtin_prefetch(ahead + i, 0, 2);
      }
      Floats value[kVectors];
      LLMC_UNROLL for (int v = 0; v < kVectors; ++v) value[v] = load_cached(values + v * kLanes);
      LLMC_UNROLL for (int r = 0; r < kRows; ++r) {
        const Floats weight = splat(weights[r][key]);
        LLMC_UNROLL for (int v = 0; v < kVectors; ++v) sums[r][v] = fma(value[v], weight, sums[r][v]);
      }
    }
  }
  LLMC_UNROLL for (int r = 0; r < kRows; ++r) {
    LLMC_UNROLL for (int v = 0; v < kVectors; ++v) store(segment.out[r].values + first + v * kLanes, sums[r][v]);
  }
}

template <int kRows>
static void attend_rows(const Segment& segment) {
  constexpr int kVectors = kLanes == 16 || kRows <= 2 ? 4 : 2, kStep = kVectors * kLanes;  // what registers allow
  alignas(kCacheLine) Scores scores[kRows];
  for (int key = segment.keys.begin / kStep * kStep; key < segment.keys.end; key += kStep) {
    if (kLanes == 16 && segment.keys.end - key <= kStep / 2) {
      score_keys<kRows, kVectors / 2>(segment, key, scores);
    } else {
      score_keys<kRows, kVectors>(segment, key, scores);
    }
  }
  for (int r = 0; r < kRows; ++r) weigh_keys(segment, segment.seen[r], scores[r], segment.out[r]);
  for (int first = 0; first + kStep <= kCachedValueDim; first += kStep)
    sum_values<kRows, kVectors>(segment, first, scores);
  if constexpr (kCachedValueDim % kStep) sum_values<kRows, kVectors / 2>(segment, kCachedValueDim - kStep / 2, scores);
}

template <int... kIndex>
static void attend_segment(const Segment& segment, int rows, std::integer_sequence<int, kIndex...>) {
  static constexpr void (*by_rows[])(const Segment&) = {attend_rows<kIndex + 1>...};
  by_rows[rows - 1](segment);
}

static inline void attend_segment(const Segment& segment, int rows) {
  attend_segment(segment, rows, std::make_integer_sequence<int, kTileRows>());
}

}  // namespace llmc::LLMC_STACK
