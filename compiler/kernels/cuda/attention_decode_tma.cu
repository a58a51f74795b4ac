// Hopper's decode attention for many sequences. Their lengths differ, so a block to each would leave the GPU waiting
// for the longest. Instead all their pages are put in one line, and for each KV head that is cut into equal runs, as in
// stream-K. A warp has one run, and a TMA pipeline of its own. A second kernel merges the sequences that were cut.
#include "attention.cuh"

#if LLMC_WGMMA && LLMC_HEAD_DIM <= 128 && !LLMC_LATENT_DIM
#include "attention_merge.cuh"
#include "attention_warp.cuh"
#include "tma.cuh"

namespace llmc::LLMC_STACK {
namespace {

constexpr int kWarps = 8, kThreads = 32 * kWarps;
constexpr int kMaxBlocks = 128;  // bounds the scratch memory for partial results
constexpr int kThreadSequences = 4, kMaxSequences = kThreadSequences * kThreads;
constexpr int kStages = std::min(4, (16 << 10) / kPageBytes);
constexpr int kMinRunPages = 4;

struct Shared {
  alignas(128) char stages[kWarps][kStages][kPageBytes];
  QueryRow queries[kWarps][16];
  Sequence sequences[kMaxSequences];
  int starts[kMaxSequences];  // each sequence's place in the line
  int warp_totals[kWarps];
  uint64_t barriers[kWarps][kStages];
};

// A job is a tile of a sequence's rows with the pages that it sees. The line has a sequence's jobs one after another.
struct Job {
  Sequence sequence;
  int first_row, first_page, pages;
  int start;  // in the line
};

// What a warp leaves for the merge, about the job that starts in its run and goes on in later ones.
struct alignas(16) CutJob {
  Sequence sequence;
  int first_row, later_runs;  // 0 if there is no such job
};

// By KV head and then by run. Partials are 16 rows for each.
struct Results {
  CutJob* cut_jobs;
  Partial *of_cut_jobs, *of_continued_jobs;
  int runs;
};

__device__ __forceinline__ int pages_seen(const Attention& op, const Sequence& sequence) {
  return (sequence.length + kPageTokens - 1) / kPageTokens - first_page_seen(op, sequence, sequence.first_token);
}

// By the whole block. Gives the line's length.
__device__ __forceinline__ int lay_out_line(const Attention& op, Shared& shared) {
  int lengths[kThreadSequences], own_total = 0;
#pragma unroll
  for (int i = 0; i < kThreadSequences; ++i) {
    const int index = kThreadSequences * threadIdx.x + i;
    const Sequence sequence = index < op.batch.sequences ? op.batch.sequence[index] : Sequence{};
    shared.sequences[index] = sequence;
    const int rows = sequence.count * (op.heads / op.kv_heads);
    own_total += lengths[i] = rows > kDecodeRows ? 0 : (rows + 15) / 16 * pages_seen(op, sequence);
  }
  int start = warp_prefix_sum(own_total), total = 0;
  if (threadIdx.x % 32 == 31) shared.warp_totals[threadIdx.x / 32] = start;
  __syncthreads();
  start -= own_total;
#pragma unroll
  for (int warp = 0; warp < kWarps; ++warp) {
    total += shared.warp_totals[warp];
    if (warp < threadIdx.x / 32) start += shared.warp_totals[warp];
  }
#pragma unroll
  for (int i = 0; i < kThreadSequences; ++i)
    shared.starts[kThreadSequences * threadIdx.x + i] = start, start += lengths[i];
  __syncthreads();
  return total;
}

// The job that has this place in the line.
__device__ __forceinline__ Job job_at(const Attention& op, const Shared& shared, int place) {
  int index = 0;
  for (int step = 1 << (31 - __clz(op.batch.sequences)); step; step /= 2) {
    if (index + step < op.batch.sequences && shared.starts[index + step] <= place) index += step;
  }
  const Sequence sequence = shared.sequences[index];
  Job job{sequence, 0, first_page_seen(op, sequence, sequence.first_token), pages_seen(op, sequence),
          shared.starts[index]};
  while (job.start + job.pages <= place) job.start += job.pages, job.first_row += 16;
  return job;
}

// A warp's requests for the pages from `next` to `end` in the line. Its lanes look up 32 at a time, a batch ahead.
struct PageStream {
  int next, end, kv_head;
  int ids, later_ids, used = 0;

  __device__ __forceinline__ PageStream(const Attention& op, const Shared& shared, int begin, int end, int kv_head)
      : next(begin),
        end(end),
        kv_head(kv_head),
        ids(look_up(op, shared, begin)),
        later_ids(look_up(op, shared, begin + 32)) {}

  __device__ __forceinline__ void request(const Attention& op, const Shared& shared, unsigned stage, unsigned barrier) {
    if (next == end) return;
    const Cached* page = cached_page(op, __shfl_sync(~0u, ids, used), kv_head);
    if (elect_one())
      mbarrier_expect_tx(barrier, kPageBytes), tma_load(stage, page, kPageBytes, barrier, l2_evict_first());
    ++next;
    if (++used == 32) used = 0, ids = later_ids, later_ids = look_up(op, shared, next + 32);
  }

 private:
  __device__ __forceinline__ int look_up(const Attention& op, const Shared& shared, int first) const {
    const int place = first + threadIdx.x % 32;
    if (place >= end) return 0;
    const Job job = job_at(op, shared, place);
    return op.batch.pages[job.sequence.first_page + job.first_page + place - job.start];
  }
};

// Norms and rotates the job's queries into `queries`. With `append_kv`, the first lanes also get a part of the new key,
// and the next a part of the new value.
__device__ __forceinline__ Floats prepare_heads(const Attention& op, const Job& job, int kv_head, bool append_kv,
                                                QueryRow* queries) {
  constexpr int kAtOnce = 2;  // parts of queries that a lane loads together
  const int lane = threadIdx.x % 32, parts = rows_from(op, job.sequence, job.first_row) * kParts;
  Floats fresh;
  const auto prepare = [&](auto part_of) {
    const auto place_queries = [&](int first) {
      Floats values[kAtOnce];
#pragma unroll
      for (int n = 0; n < kAtOnce; ++n) {
        const int i = first + 32 * n + lane;
        const Row row(op, job.sequence, kv_head, job.first_row + i / kParts);
        values[n] = part_of(op, row.token, row.head, i % kParts);
      }
#pragma unroll
      for (int n = 0; n < kAtOnce; ++n) {
        const int i = first + 32 * n + lane;
        if (i < parts) store(&queries[i / kParts][i % kParts], narrowed(values[n]));
      }
    };
    // Without a branch, so that these loads are issued along with the first queries'.
    fresh =
        part_of(op, job.sequence.first_token, append_kv ? cached_head(op, kv_head, lane < kParts) : 0, lane % kParts);
    place_queries(0);
#pragma unroll 1
    for (int first = 32 * kAtOnce; first < parts; first += 32 * kAtOnce) place_queries(first);
  };
  if (rope_only(op)) {
    prepare([](auto&&... at) { return rotated_head_part(at...); });
  } else if (norms_by_shuffle(op)) {
    prepare([](auto&&... at) { return shuffled_head_part(at...); });
  } else {
    prepare([](auto&&... at) { return any_head_part(at...); });
  }
  __syncwarp();
  return fresh;
}

__device__ __forceinline__ void write_rows(const Attention& op, const Job& job, int kv_head,
                                           const WarpAttention<1, kWarps>& softmax) {
#pragma unroll
  for (int lower = 0; lower < 2; ++lower) {
    const int row = threadIdx.x % 32 / 4 + 8 * lower;
    if (row >= rows_from(op, job.sequence, job.first_row)) break;
    const Row own(op, job.sequence, kv_head, job.first_row + row);
    const float inverse_sum = __fdividef(1, denominator(op, own.head, softmax.row_max[lower], softmax.row_sum[lower]));
#pragma unroll
    for (int part = 0; part < kValueDim / 8; ++part) {
      const float* two = softmax.out[part] + 2 * lower;
      *reinterpret_cast<Pair*>(own.output(op) + softmax.out_dim(part)) =
          pair_of(two[0] * inverse_sum, two[1] * inverse_sum);
    }
  }
}

// With `append_kv`, each sequence has one new token.
__global__ void __launch_bounds__(kThreads, 1)
    stream_kv_kernel(const __grid_constant__ Attention op, bool append_kv, Results results) {
  extern __shared__ __align__(128) char raw[];
  Shared& shared = *reinterpret_cast<Shared*>(raw);
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0), lane = threadIdx.x % 32;  // tells the compiler it is uniform
  const unsigned stages = __cvta_generic_to_shared(shared.stages[warp]);
  const unsigned barriers = __cvta_generic_to_shared(shared.barriers[warp]);
  pdl_launch_dependents();
  if (lane < kStages) mbarrier_init(barriers + 8 * lane);
  const int total = lay_out_line(op, shared), run_pages = max(kMinRunPages, (total + results.runs - 1) / results.runs);
  // Neighbouring warps have the same pages' other heads, which lie next to each other.
  const int kv_head = (blockIdx.x * kWarps + warp) % op.kv_heads, run = (blockIdx.x * kWarps + warp) / op.kv_heads;
  if (run >= results.runs) return;
  const int begin = min(run * run_pages, total), end = min(begin + run_pages, total),
            own = kv_head * results.runs + run;
  PageStream pages(op, shared, begin, end, kv_head);
  pdl_wait();
  const auto request = [&](int stage) { pages.request(op, shared, stages + stage * kPageBytes, barriers + 8 * stage); };
  request(0);  // the first queries' loads would queue behind all stages, so the others are requested after them

  CutJob cut{};
  for (int place = begin, stage = 0, parity = 0; place < end;) {
    const Job job = job_at(op, shared, place);
    const int job_end = job.start + job.pages, rows = rows_from(op, job.sequence, job.first_row);
    const auto mask_of = [&](int row) {
      return Mask(op, job.sequence, Row(op, job.sequence, kv_head, job.first_row + row).token);
    };
    const Mask masks[2] = {mask_of(lane / 4), mask_of(lane / 4 + 8)};
    const int slot = append_kv ? op.batch.slots[job.sequence.first_token] : -1;
    const Floats fresh = prepare_heads(op, job, kv_head, append_kv, shared.queries[warp]);
#pragma unroll 1
    for (int later = 1; later < kStages && place == begin; ++later) request(later);
    // The last page may be on its way already, so the new key and value go into its stage as well as into the cache.
    const bool appends = slot >= 0 && job_end <= end && lane < 2 * kParts;
    if (appends) write_cache(op, slot, kv_head, lane < kParts, lane % kParts, fresh);
    WarpAttention<1, kWarps> softmax;
    softmax.read_queries(shared.queries[warp], rows);

    for (; place < min(job_end, end); ++place) {
      Cached* const page = reinterpret_cast<Cached*>(shared.stages[warp][stage]);
      mbarrier_wait(barriers + 8 * stage, parity);
      if (place + 1 == job_end) {
        if (appends) write_page(page, slot % kPageTokens, lane < kParts, lane % kParts, fresh);
        fence_proxy_async();
        __syncwarp();
      }
      softmax.attend<1>(op, masks, (job.first_page + place - job.start) * kPageTokens, PageFragments<1>{page});
      __syncwarp();
      request(stage);
      if (++stage == kStages) stage = 0, parity ^= 1;
    }

    softmax.reduce_row_sums();
    if (job.start < begin) {
      softmax.write_partials(results.of_continued_jobs + 16 * own, rows);
    } else if (job_end > end) {
      softmax.write_partials(results.of_cut_jobs + 16 * own, rows);
      cut = {job.sequence, job.first_row, (job_end - 1) / run_pages - run};
    } else {
      write_rows(op, job, kv_head, softmax);
    }
  }
  if (lane == 0) results.cut_jobs[own] = cut;
}

// blockIdx is (run, KV head).
__global__ void __launch_bounds__(kMergeThreads) merge_runs(const __grid_constant__ Attention op, Results results) {
  constexpr int kAtOnce = 8;
  pdl_launch_dependents();
  pdl_wait();
  const int own = blockIdx.y * results.runs + blockIdx.x;
  const CutJob cut = results.cut_jobs[own];
  if (!cut.later_runs) return;
  for (int i = threadIdx.x; i < rows_from(op, cut.sequence, cut.first_row) * kQuads; i += kMergeThreads) {
    const int row = i / kQuads, dim = i % kQuads * 4;
    const Partial* const later = results.of_continued_jobs + 16 * (own + 1) + row;
    Merged merged;
    merged.add<1>(results.of_cut_jobs + 16 * own + row, 0, 1, dim);
    merged.add<kAtOnce>(later, 16, cut.later_runs, dim);
    for (int done = kAtOnce; done < cut.later_runs; done += kAtOnce) {
      merged.add<kAtOnce>(later + 16 * done, 16, cut.later_runs - done, dim);
    }
    const Row whose(op, cut.sequence, blockIdx.y, cut.first_row + row);
    merged.write(op, whose.head, whose.output(op) + dim);
  }
}

}  // namespace

bool attention_decode_tma(const Attention& op, bool append_kv, Scratch scratch) {
  const int blocks = std::min(sm_count, kMaxBlocks), runs = blocks * kWarps / op.kv_heads, count = runs * op.kv_heads;
  if (!runs || op.batch.sequences > kMaxSequences || (append_kv && op.batch.tokens != op.batch.sequences)) return false;
  const Results results{scratch.take<CutJob>(count), scratch.take<Partial>(16 * count),
                        scratch.take<Partial>(16 * count), runs};
  launch<stream_kv_kernel, sizeof(Shared)>(blocks, kThreads, sizeof(Shared), op, append_kv, results);
  launch<merge_runs>(dim3(runs, op.kv_heads), kMergeThreads, 0, op, results);
  return true;
}

}  // namespace llmc::LLMC_STACK

#else
bool llmc::LLMC_STACK::attention_decode_tma(const Attention&, bool, Scratch) { return false; }
#endif
