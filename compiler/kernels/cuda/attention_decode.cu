// Attention for sequences with few new tokens, which is bound by reading the cache. It is split-KV (Flash-Decoding): a
// sequence's pages are split over blocks, and then over teams of warps, which load them straight into registers. A
// second kernel merges the splits.
#include <algorithm>
#include <type_traits>

#include "attention_merge.cuh"
#include "attention_warp.cuh"

namespace llmc::LLMC_STACK {
namespace {

constexpr int kMaxSplitBlocks = 512;              // bounds the scratch memory for partial results
constexpr int kLaneSplits = 16, kMergeLanes = 8;  // a thread merges so many splits at once; more take a group of lanes
constexpr int kMaxSplits = kLaneSplits * kMergeLanes;
constexpr int kMinStreamedJobs = 128;  // sequences times KV heads, from which attention_decode_tma() is faster
constexpr int kSlices = kWide ? 4 : kCachedDim == 256 && !kLatent ? 2 : 1;  // warps in a team
constexpr int kSliceDim = kSlices > 1 ? 128 : kCachedDim;
constexpr bool kPageInRegisters = 2 * kPageTokens * kSliceDim * sizeof(Real) <= 8192;
// Blocks are small if there are many, and large if each can have an SM to itself.
constexpr int kSmallBlockWarps = kSliceDim > 128 ? 2 : 4,
              kLargeBlockWarps = kPageInRegisters && LLMC_SM >= 80 ? 8 : kSmallBlockWarps;
constexpr int kSmallBlocksPerSm = kPageInRegisters && LLMC_SM >= 80 && !(kWide && kLatent) ? 3 : 2;

// Dynamic shared memory holds the queries, and once those are in registers each team's partial results.
constexpr int shared_bytes(int warps, int rows) {
  return rows * std::max(warps / kSlices * sizeof(Partial), sizeof(QueryRow));
}
template <int Warps>
constexpr int kMaxShared = shared_bytes(Warps, 16) + kTeamBytes<kSlices, Warps>;

// The pages that a sequence sees, cut into at most `max_splits` splits of at least `teams` pages.
struct Splits {
  int first_page, end_page, pages_each, count;

  __device__ __forceinline__ Splits(const Attention& op, const Sequence& sequence, int max_splits, int teams)
      : first_page(first_page_seen(op, sequence, sequence.first_token)),
        end_page((sequence.length + kPageTokens - 1) / kPageTokens),
        pages_each(max(teams, (end_page - first_page + max_splits - 1) / max_splits)),
        count((end_page - first_page + pages_each - 1) / pages_each) {}
};

// blockIdx is (sequence, KV head and tile of 16 rows, split).
template <int Warps>
__global__ void __launch_bounds__(32 * Warps, kPageInRegisters&& Warps == kSmallBlockWarps ? kSmallBlocksPerSm : 1)
    split_kv_kernel(const __grid_constant__ Attention op, bool append_kv, int tiles, Partial* split_partials) {
  using Own = Slice<kSlices>;
  constexpr int kThreads = 32 * Warps, kTeams = Warps / kSlices;
  extern __shared__ uint4 shared[];
  QueryRow* const queries = reinterpret_cast<QueryRow*>(shared);
  Partial* const team_partials = reinterpret_cast<Partial*>(shared);
  const int team = Own::team(), lane = threadIdx.x % 32;
  const int kv_head = blockIdx.y / tiles, first_row = blockIdx.y % tiles * 16, split = blockIdx.z;
  pdl_launch_dependents();

  const Sequence sequence = op.batch.sequence[blockIdx.x];
  const int rows = rows_from(op, sequence, first_row);
  const Splits splits(op, sequence, gridDim.z, kTeams);
  if (rows <= 0 || split >= splits.count) {
    if (blockIdx.x + blockIdx.y + blockIdx.z == 0) pdl_wait();
    return;
  }
  const int begin = splits.first_page + split * splits.pages_each,
            end = min(begin + splits.pages_each, splits.end_page);
  const int32_t* table = op.batch.pages + sequence.first_page;
  // Large blocks are bound by latency, so they read the page table a page early. Small ones have no register to spare.
  constexpr bool kReadsAhead = Warps > kSmallBlockWarps;
  int next_id = kReadsAhead ? table[min(begin + team, end - 1)] : 0;
  const auto prefetch_page = [&](const Cached* page) {
    for (int i = threadIdx.x % (32 * kSlices) * 128; i < kPageBytes; i += 32 * kSlices * 128)
      prefetch(reinterpret_cast<const char*>(page) + i);
  };
  // FP8 pages are half the size, so small blocks prefetch twice as many to keep the memory as busy.
  constexpr bool kTwoAhead = kFp8Cache && !kReadsAhead;
  const auto fetch_page = [&](int at) {
    const Cached* page = cached_page(op, kReadsAhead ? next_id : table[min(at, end - 1)], kv_head);
    if (kReadsAhead) next_id = table[min(at + kTeams, end - 1)];
    if (!kTwoAhead && at < end) prefetch_page(page);
    if (kTwoAhead && at + kTeams < end) prefetch_page(cached_page(op, table[at + kTeams], kv_head));
    return page;
  };
  const Cached* page = fetch_page(begin + team);
  if (kTwoAhead) prefetch_page(page);
  const Mask masks[2] = {Mask(op, sequence, Row(op, sequence, kv_head, first_row + lane / 4).token),
                         Mask(op, sequence, Row(op, sequence, kv_head, first_row + lane / 4 + 8).token)};
  // The block appends the new tokens that fall in its pages. Blocks for other tiles of rows write the same values.
  const int first_new = sequence.length - sequence.count, first_own = max(first_new, begin * kPageTokens);
  const int writes = append_kv ? max(0, min(sequence.length, end * kPageTokens) - first_own) : 0;
  const int first_written = sequence.first_token + first_own - first_new,
            parts = (rows + kPageHalves * writes) * kParts;
  pdl_wait();

  // Norms and rotates the queries, and then each appended key and value. A thread loads `count` parts at once.
  const auto place_parts = [&](auto count, auto part_of) {
    for (int first = threadIdx.x; first < parts; first += count * kThreads) {
      Floats values[count];
      int slots[count];
#pragma unroll
      for (int n = 0; n < count; ++n) {
        const int i = min(first + n * kThreads, parts - 1), cached = i / kParts - rows;
        const Row row(op, sequence, kv_head, first_row + i / kParts);
        const int token = cached < 0 ? row.token : first_written + cached / kPageHalves;
        values[n] =
            part_of(op, token, cached < 0 ? row.head : cached_head(op, kv_head, cached % kPageHalves == 0), i % kParts);
        slots[n] = append_kv ? op.batch.slots[token] : -1;
      }
#pragma unroll
      for (int n = 0; n < count; ++n) {
        const int i = first + n * kThreads, cached = i / kParts - rows;
        if (cached < 0) {
          store(&queries[i / kParts][i % kParts], narrowed(values[n]));
        } else if (i < parts && slots[n] >= 0) {
          write_cache(op, slots[n], kv_head, cached % kPageHalves == 0, i % kParts, values[n]);
        }
      }
    }
  };
  if (parts > kThreads && rope_only(op)) {
    place_parts(std::integral_constant<int, (Warps > 4 ? 2 : 4)>{},
                [](auto&&... at) { return rotated_head_part(at...); });
  } else if (norms_by_shuffle(op)) {
    place_parts(std::integral_constant<int, (Warps > 4 ? 1 : 2)>{},
                [](auto&&... at) { return shuffled_head_part(at...); });
  } else {
    place_parts(std::integral_constant<int, 1>{}, [](auto&&... at) { return head_part(at...); });
  }
  __syncthreads();
  WarpAttention<kSlices, Warps> softmax;
  softmax.read_queries(queries, rows);

  using Fragments = std::conditional_t<kPageInRegisters, LoadedFragments<kSlices>, PageFragments<kSlices>>;
  for (int at = begin + team; at < end; at += kTeams) {
    // A page that fits the registers is loaded whole before any of it is used.
    const Fragments fragments{PageFragments<kSlices>{page}};
    page = fetch_page(at + kTeams);
    softmax.template attend<1>(op, masks, at * kPageTokens, fragments);
  }

  softmax.reduce_row_sums();
  __syncthreads();  // every warp has read its queries
  softmax.write_partials(team_partials + team * rows, rows);
  __syncthreads();

  Partial* const own_partials = split_partials + ((blockIdx.x * gridDim.y + blockIdx.y) * gridDim.z + split) * 16;
#pragma unroll 2
  for (int i = threadIdx.x; i < rows * kQuads; i += kThreads) {
    const int row = i / kQuads, dim = i % kQuads * 4;
    Merged merged;
    merged.add<kTeams>(team_partials + row, rows, kTeams, dim);
    if (splits.count == 1) {
      const Row own(op, sequence, kv_head, first_row + row);
      merged.write(op, own.head, own.output(op) + dim);
    } else {
      store(own_partials[row].out + dim, merged.out);
      if (dim == 0) own_partials[row].row_max = merged.row_max, own_partials[row].row_sum = merged.row_sum;
    }
  }
}

// blockIdx is (sequence, KV head and tile, part of the tile). `Lanes` neighbouring lanes share the splits of four dims.
template <int Lanes>
__global__ void __launch_bounds__(kMergeThreads, 1)
    merge_splits(const __grid_constant__ Attention op, int tiles, int max_splits, int teams,
                 const Partial* split_partials) {
  pdl_launch_dependents();
  const Sequence sequence = op.batch.sequence[blockIdx.x];
  const int i = (blockIdx.z * kMergeThreads + threadIdx.x) / Lanes, lane = threadIdx.x % Lanes, row = i / kQuads,
            dim = i % kQuads * 4;
  const int first_row = blockIdx.y % tiles * 16;
  const int splits = row < rows_from(op, sequence, first_row) ? Splits(op, sequence, max_splits, teams).count : 0;
  const Partial* const row_partials = split_partials + (blockIdx.x * gridDim.y + blockIdx.y) * max_splits * 16 + row;
  const Row own(op, sequence, blockIdx.y / tiles, first_row + row);
  Real* const out = own.output(op) + dim;
  pdl_wait();
  if (splits <= 1) return;

  Merged merged;
  const int count = (splits - lane + Lanes - 1) / Lanes;
  if (splits > kLaneSplits / 2 * Lanes) {
    merged.add<kLaneSplits>(row_partials + 16 * lane, 16 * Lanes, count, dim);
  } else if (count > 0) {
    merged.add<kLaneSplits / 2>(row_partials + 16 * lane, 16 * Lanes, count, dim);
  }
  if constexpr (Lanes > 1) merged.add_lanes<Lanes>();
  if (lane == 0) merged.write(op, own.head, out);
}

}  // namespace

void attention_decode(const Attention& op, bool append_kv, Scratch scratch) {
  const int group = op.heads / op.kv_heads, sequences = op.batch.sequences;
  if (sequences * op.kv_heads >= kMinStreamedJobs && attention_decode_tma(op, append_kv, scratch)) return;
  const int max_rows = std::min(kDecodeRows, group * (op.batch.tokens == sequences ? 1 : op.batch.tokens));
  const int tiles = ceil_div(max_rows, 16), tile_rows = std::min(max_rows, 16);
  const int jobs = sequences * op.kv_heads * tiles;
  // Not every sequence can have the most rows, and a block without any ends at once.
  const int busy = std::min(jobs, (op.batch.tokens * group + 15 * sequences) / 16 * op.kv_heads);
  // A few jobs are bound by latency, and finish soonest with an SM to each block.
  const bool large_blocks = busy <= (kLargeBlockWarps > kSmallBlockWarps ? sm_count / 2 : 32);
  const int blocks = (large_blocks ? 1 : kSmallBlocksPerSm) * sm_count;
  const int splits = std::clamp(std::min(blocks / busy, kMaxSplitBlocks / jobs), 1, kMaxSplits);
  const int warps = large_blocks ? kLargeBlockWarps : kSmallBlockWarps, shared = shared_bytes(warps, tile_rows);
  Partial* partials = splits > 1 ? scratch.take<Partial>(jobs * splits * 16) : nullptr;
  dim3 grid(sequences, op.kv_heads * tiles, splits);
  large_blocks ? launch<split_kv_kernel<kLargeBlockWarps>, kMaxShared<kLargeBlockWarps>>(grid, 32 * warps, shared, op,
                                                                                         append_kv, tiles, partials)
               : launch<split_kv_kernel<kSmallBlockWarps>, kMaxShared<kSmallBlockWarps>>(grid, 32 * warps, shared, op,
                                                                                         append_kv, tiles, partials);
  if (!partials) return;
  const int lanes = splits > kLaneSplits ? kMergeLanes : 1, teams = warps / kSlices;
  grid.z = ceil_div(tile_rows * kQuads * lanes, kMergeThreads);
  lanes > 1 ? launch<merge_splits<kMergeLanes>>(grid, kMergeThreads, 0, op, tiles, splits, teams, partials)
            : launch<merge_splits<1>>(grid, kMergeThreads, 0, op, tiles, splits, teams, partials);
}

}  // namespace llmc::LLMC_STACK
