// Paged attention: cuts a batch into items of work. A row is one query head of one token.
#include "attention_segment.h"
#include "pool.h"

namespace llmc::LLMC_STACK {
namespace {

constexpr int kRunRows = 48;  // rows that visit a segment while it is in the cache
constexpr int kTreeTokens = 64;
constexpr int kPathPages = kTreeTokens / kPageTokens + 1;

// Neighbouring new tokens of one sequence. It gives an item for each KV head, or if it is split, for each KV head and
// segment. Either way the same partials are merged in the same order, so the choice may depend on the threads.
struct Run {
  const Sequence* sequence;
  int first, tokens;  // among the sequence's new tokens
  int first_segment, segments;
  int first_item;
  Partial* partials;  // null unless it is split: [kv_heads][segments][rows]
};

// The bits of the earlier new tokens that new token `index` does not see.
uint64_t hidden_before(const Attention& op, const Sequence& sequence, int index) {
  const uint64_t hidden = op.batch.tree_masks[sequence.first_token + index];
  return index < kTreeTokens ? hidden & ((uint64_t(1) << index) - 1) : hidden;
}

// Hidden tokens are not counted: see Pages.
KeyRange keys_seen(const Attention& op, const Sequence& sequence, int index) {
  if (!kCausal) return {0, sequence.length};
  const int end =
      sequence.length - sequence.count + index + 1 - __builtin_popcountll(hidden_before(op, sequence, index));
  const int begin = op.window ? op.batch.positions[sequence.first_token + index] - op.window + 1 : 0;
  return {smaller(larger(begin, 0), end - 1), end};
}

// A run's view of its sequence's pages. A token in a tree sees a copy of the last few with the hidden tokens taken out,
// so that it gets the very bits that it would get in plain text.
class Pages {
 public:
  Pages(const Attention& op, const Run& run, int kv_head, int end_segment)
      : op_(op), table_(op.batch.pages + run.sequence->first_page), kv_head_(kv_head) {
    const Sequence& sequence = *run.sequence;
    last_ = (keys_seen(op, sequence, run.first + run.tokens - 1).end - 1) / kPageTokens;
    const uint64_t hidden = hidden_before(op, sequence, run.first);
    const int cached = sequence.length - sequence.count;
    if (!hidden || end_segment * kSegmentKeys <= cached) return;
    first_copied_ = cached / kPageTokens;
    memcpy(copies_[0], shared(first_copied_), sizeof copies_[0]);
    for (int index = 0, to = cached % kPageTokens; index <= smaller(run.first, kTreeTokens - 1); ++index) {
      if (hidden >> index & 1) continue;
      const int from = cached + index;
      copy_cached_token(shared(from / kPageTokens), from % kPageTokens, copies_[to / kPageTokens], to % kPageTokens);
      ++to;
    }
  }

  const Cached* operator[](int page) const {
    page = smaller(page, last_);
    return page < first_copied_ ? shared(page) : copies_[smaller(page - first_copied_, kPathPages - 1)];
  }

 private:
  const Cached* shared(int page) const { return page_of(op_, table_[page], kv_head_); }

  const Attention& op_;
  const int32_t* table_;
  int kv_head_, last_, first_copied_ = INT32_MAX;
  alignas(kCacheLine) Cached copies_[kPathPages][kPageHalves * kPageValues];
};

class Attender {
 public:
  Attender(const Attention& op, Scratch& scratch)
      : op_(op),
        group_(op.heads / op.kv_heads),
        queries_(scratch.take<float>(int64_t(op.batch.tokens) * op.heads * kCachedDim)),
        runs_(scratch.take<Run>(op.batch.tokens)) {
    cut_runs();
    split_runs(scratch);
  }

  void run() const {
    const int tokens = op_.batch.tokens;
    // Tokens of a page share cache lines, so they go to one thread.
    parallel_for(op_.kv_heads * tokens, tokens > kPageTokens ? kPageTokens : 8, [&](int item) {
      enter_token(op_, item % tokens, item / tokens, queries_ + int64_t(item) * group_ * kCachedDim);
    });
    parallel_for(items_, [&](int item) { attend_item(item); });
    for (const Run* run = runs_; run < runs_ + run_count_; ++run) {
      if (!run->partials) continue;
      const int rows = run->tokens * group_;
      parallel_for(op_.kv_heads * rows, ceil_div(64, run->segments), [&](int item) {
        const Partial* partials = run->partials + int64_t(item / rows) * run->segments * rows + item % rows;
        Partial total = partials[0];
        for (int segment = 1; segment < run->segments; ++segment) merge(total, partials[int64_t(segment) * rows]);
        write_row(*run, item / rows, item % rows, total);
      });
    }
  }

 private:
  void cut_runs() {
    const int most = larger(1, kRunRows / group_);
    int covered = 0;
    for (const Sequence* sequence = op_.batch.sequence; sequence < op_.batch.sequence + op_.batch.sequences;
         ++sequence) {
      if (sequence->count <= 0) continue;
      covered += sequence->count;
      if (covered > op_.batch.tokens || sequence->first_token + sequence->count > op_.batch.tokens ||
          sequence->count > sequence->length) {
        throw std::runtime_error("a step's sequences do not fit its tokens");
      }
      const auto plain = [&](int index) { return !hidden_before(op_, *sequence, index); };
      for (int first = 0, end; first < sequence->count; first = end) {
        KeyRange keys = keys_seen(op_, *sequence, first);
        for (end = first + 1; end < smaller(sequence->count, first + most) && plain(first) && plain(end); ++end) {
          const KeyRange more = keys_seen(op_, *sequence, end);
          keys = {smaller(keys.begin, more.begin), more.end};
        }
        const int first_segment = keys.begin / kSegmentKeys,
                  segments = ceil_div(keys.end, kSegmentKeys) - first_segment;
        runs_[run_count_++] = {sequence, first, end - first, first_segment, segments, 0, nullptr};
      }
    }
  }

  // Splits the runs whose items are too large a part of the whole to keep all threads busy, while scratch lasts.
  void split_runs(Scratch& scratch) {
    const auto cost = [](const Run& run) { return int64_t(run.tokens) * run.segments; };
    int64_t total = 0;
    for (int i = 0; i < run_count_; ++i) total += cost(runs_[i]) * op_.kv_heads;
    const int threads = pool_threads();
    for (Run* run = runs_; run < runs_ + run_count_; ++run) {
      const int64_t partials = cost(*run) * op_.heads;
      const bool fits = round_up(partials * sizeof(Partial), 256) <= scratch.left;
      if (threads > 1 && run->segments > 1 && cost(*run) * 4 * threads > total && fits) {
        run->partials = scratch.take<Partial>(partials);
      }
      run->first_item = items_;
      items_ += op_.kv_heads * (run->partials ? run->segments : 1);
    }
  }

  void attend_item(int item) const {
    const Run* found = runs_;
    for (int count = run_count_; count > 1; count -= count / 2) {
      if (found[count / 2].first_item <= item) found += count / 2;
    }
    const Run& run = *found;
    const int index = item - run.first_item, rows = run.tokens * group_;
    if (run.partials) {
      const int kv_head = index / run.segments, segment = run.first_segment + index % run.segments;
      attend(run, kv_head, 0, rows, segment, segment + 1, run.partials + int64_t(index) * rows);
      return;
    }
    for (int first = 0; first < rows; first += kRunRows) {
      const int count = smaller(kRunRows, rows - first);
      Partial totals[kRunRows];
      attend(run, index, first, count, run.first_segment, run.first_segment + run.segments, totals);
      for (int row = 0; row < count; ++row) write_row(run, index, first + row, totals[row]);
    }
  }

  // totals[i] becomes row first_row + i's attention to the given segments.
  void attend(const Run& run, int kv_head, int first_row, int rows, int first_segment, int end_segment,
              Partial* totals) const {
    const Pages pages(op_, run, kv_head, end_segment);
    const int64_t first_token = int64_t(kv_head) * op_.batch.tokens + run.sequence->first_token + run.first;
    const float* queries = queries_ + (first_token * group_ + first_row) * kCachedDim;
    for (int row = 0; row < rows; ++row) totals[row].sum = 0;
    Partial partials[kTileRows];
    alignas(kCacheLine) Cached latent_values[kLatent ? kSegmentPages : 1][kPageValues];
    Segment segment;
    segment.softcap = op_.softcap;
    segment.out = partials;
    for (int index = first_segment; index < end_segment; ++index) {
      for (int i = 0; i < 2 * kSegmentPages; ++i) segment.pages[i] = pages[index * kSegmentPages + i];
      for (int i = 0; i < kSegmentPages; ++i) {
        const bool repeats = i && segment.pages[i] == segment.pages[i - 1];  // as they do beyond the last key
        if (kLatent && !repeats) transpose_values(segment.pages[i], latent_values[i]);
        segment.values[i] = !kLatent  ? segment.pages[i] + kPageValues
                            : repeats ? segment.values[i - 1]
                                      : latent_values[i];
      }
      const auto within = [&](int key) { return smaller(larger(key - index * kSegmentKeys, 0), kSegmentKeys); };
      for (int first = 0; first < rows; first += kTileRows) {
        const int count = smaller(kTileRows, rows - first);
        segment.keys = {kSegmentKeys, 0};
        for (int r = 0; r < count; ++r) {
          const KeyRange all = keys_seen(op_, *run.sequence, run.first + (first_row + first + r) / group_);
          const KeyRange seen = segment.seen[r] = {within(all.begin), within(all.end)};
          if (seen.begin == seen.end) continue;
          segment.keys = {smaller(segment.keys.begin, seen.begin), larger(segment.keys.end, seen.end)};
        }
        if (segment.keys.end == 0) continue;
        segment.queries = queries + first * kCachedDim;
        attend_segment(segment, count);
        for (int r = 0; r < count; ++r) merge(totals[first + r], partials[r]);
      }
    }
  }

  void write_row(const Run& run, int kv_head, int row, const Partial& total) const {
    const int64_t token = run.sequence->first_token + run.first + row / group_;
    const int head = kv_head * group_ + row % group_;
    float* out = static_cast<float*>(op_.out) + (token * op_.heads + head) * kValueDim;
    float factor = total.sum == 0 ? __builtin_nanf("") : 1 / total.sum;  // 0 if every score was -inf
    if (op_.sinks && total.sum != 0) {
      const float lead = op_.sinks[head] - total.largest, shrink = exp_of_negative(minus_size(splat(lead)))[0];
      factor = lead > 0 ? shrink / (total.sum * shrink + 1) : 1 / (total.sum + shrink);
    }
    factor *= kCachedUnit;
    for (int i = 0; i < kValueDim; i += kLanes) store_first(out + i, load(total.values + i) * factor, kValueDim - i);
  }

  const Attention& op_;
  const int group_;       // query heads to a KV head
  float* const queries_;  // [kv_heads][tokens][group][kCachedDim]
  Run* const runs_;
  int run_count_ = 0, items_ = 0;
};

}  // namespace

void attention(const Attention& op, Scratch scratch) { Attender(op, scratch).run(); }

}  // namespace llmc::LLMC_STACK
