// Attention for sequences with few new tokens, which is bound by reading the cache. A sequence's pages are split over
// blocks and then over warps, which read them straight into registers. A second kernel merges the splits.
#include <algorithm>
#include <type_traits>

#include "attention.cuh"

namespace llmc::LLMC_STACK {
namespace {

constexpr int kSplitBlocks = 512;  // the most that write partial results
constexpr int kMaxSplits = 32;
constexpr bool kPageInRegisters = kPageEights * sizeof(Eight) <= 8192;
// Warps in a block: for many blocks, and for so few that each has a multiprocessor to itself.
constexpr int kSharingWarps = kCachedDim > 128 ? 2 : 4,
              kLoneWarps = kPageInRegisters && LLMC_SM >= 80 ? 8 : kSharingWarps;
constexpr int kMergeThreads = 128, kQuads = kHeadDim / 4;  // a thread merges four dims of a row

// A row's softmax over some of the pages, not yet divided by its total.
struct alignas(16) Partial {
  float out[kCachedDim];
  float peak, total;
};

using QueryTile = Eight[16][kParts + 4];  // padded against bank conflicts

template <int Warps>
constexpr int kMaxShared = Warps * 16 * sizeof(Partial) + sizeof(QueryTile);

// How the pages that a sequence sees are shared out, among at most `most` splits of at least `warps` pages.
struct Splits {
  int first_page, end_page, share, count;

  __device__ __forceinline__ Splits(const Attention& op, const Sequence& sequence, int most, int warps)
      : first_page(first_page_seen(op, sequence, sequence.first_token)),
        end_page((sequence.length + kPageTokens - 1) / kPageTokens),
        share(max(warps, (end_page - first_page + most - 1) / most)),
        count((end_page - first_page + share - 1) / share) {}
};

// The sequence's rows in the tile that starts at `first_row`; not positive if it has none, or is not short.
__device__ __forceinline__ int rows_from(const Attention& op, const Sequence& sequence, int first_row) {
  const int rows = sequence.count * (op.heads / op.kv_heads);
  return rows > kDecodeRows ? 0 : min(16, rows - first_row);
}

// Four dims of a row's softmax.
struct Merged {
  float4 out = {};
  float peak = -1e30f, total = 0;

  // Takes in `count` partials, which lie `stride` apart, or Most if that is fewer. They are all read at once.
  template <int Most>
  __device__ __forceinline__ void add(const Partial* partials, int stride, int count, int dim) {
    float4 outs[Most];
    float2 states[Most];
#pragma unroll
    for (int i = 0; i < Most; ++i) {
      const Partial& partial = partials[min(i, count - 1) * stride];
      states[i] = *reinterpret_cast<const float2*>(&partial.peak), outs[i] = load<float4>(partial.out + dim);
    }
    const float before = peak;
#pragma unroll
    for (int i = 0; i < Most; ++i) peak = fmaxf(peak, states[i].x);
    const float fade = Softmax::power_of_2(before - peak);
    out = {fade * out.x, fade * out.y, fade * out.z, fade * out.w}, total *= fade;
#pragma unroll
    for (int i = 0; i < Most; ++i) {
      const float w = i < count ? Softmax::power_of_2(states[i].x - peak) : 0;
      out = {out.x + w * outs[i].x, out.y + w * outs[i].y, out.z + w * outs[i].z, out.w + w * outs[i].w};
      total += w * states[i].y;
    }
  }

  __device__ __forceinline__ void write(Real* to) const {
    const float share = __fdividef(1, total);
    reinterpret_cast<Pair*>(to)[0] = pair_of(out.x * share, out.y * share);
    reinterpret_cast<Pair*>(to)[1] = pair_of(out.z * share, out.w * share);
  }
};

// blockIdx is (sequence, KV head and tile of 16 rows, split).
template <int Warps>
__global__ void __launch_bounds__(32 * Warps, kPageInRegisters&& Warps == kSharingWarps ? 3 : 1)
    split_attention(const __grid_constant__ Attention op, bool own_write, int tiles, Partial* of_blocks) {
  constexpr int kThreads = 32 * Warps;
  extern __shared__ uint4 shared[];
  __shared__ QueryTile queries;
  Partial* const of_warps = reinterpret_cast<Partial*>(shared);
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const int kv_head = blockIdx.y / tiles, first_row = blockIdx.y % tiles * 16, split = blockIdx.z;
  pdl_launch_dependents();

  const Sequence sequence = op.batch.sequence[blockIdx.x];
  const int rows = rows_from(op, sequence, first_row);
  const Splits splits(op, sequence, gridDim.z, Warps);
  if (rows <= 0 || split >= splits.count) {
    if (blockIdx.x + blockIdx.y + blockIdx.z == 0) pdl_wait();
    return;
  }
  const int begin = splits.first_page + split * splits.share, end = min(begin + splits.share, splits.end_page);
  const int32_t* table = op.batch.pages + sequence.first_page;
  const auto fetch_page = [&](int at) {
    const Eight* page = cached_page(op, table[min(at, end - 1)], kv_head);
    if (at < end) {
      for (int i = lane * 128; i < kPageEights * sizeof(Eight); i += 32 * 128)
        prefetch(reinterpret_cast<const char*>(page) + i);
    }
    return page;
  };
  const Eight* page = fetch_page(begin + warp);
  const View views[2] = {View(op, sequence, Row(op, sequence, kv_head, first_row + lane / 4).token),
                         View(op, sequence, Row(op, sequence, kv_head, first_row + lane / 4 + 8).token)};
  // The block writes the new tokens that fall in its pages. Those for other tiles of rows write the same.
  const int first_new = sequence.length - sequence.count, first_own = max(first_new, begin * kPageTokens);
  const int writes = own_write ? max(0, min(sequence.length, end * kPageTokens) - first_own) : 0;
  const int first_written = sequence.first_token + first_own - first_new, parts = (rows + 2 * writes) * kParts;
  pdl_wait();

  // The parts are those of the queries, and then of each written token's key and value. A thread loads `count` at once.
  const auto place_parts = [&](auto count, auto part_of) {
    for (int first = threadIdx.x; first < parts; first += count * kThreads) {
      Floats values[count];
      int slots[count];
#pragma unroll
      for (int n = 0; n < count; ++n) {
        const int i = min(first + n * kThreads, parts - 1), cached = i / kParts - rows;
        const Row row(op, sequence, kv_head, first_row + i / kParts);
        const int token = cached < 0 ? row.token : first_written + cached / 2;
        values[n] = part_of(op, token, cached < 0 ? row.head : cached_head(op, kv_head, cached % 2 == 0), i % kParts);
        slots[n] = op.batch.slots[token];
      }
#pragma unroll
      for (int n = 0; n < count; ++n) {
        const int i = first + n * kThreads, cached = i / kParts - rows;
        if (cached < 0) {
          store(&queries[i / kParts][i % kParts], narrowed(values[n]));
        } else if (i < parts && slots[n] >= 0) {
          write_cache(op, slots[n], kv_head, cached % 2 == 0, i % kParts, values[n]);
        }
      }
    }
  };
  if (parts > kThreads && only_rotates(op)) {
    place_parts(std::integral_constant<int, (Warps > 4 ? 2 : 4)>{},
                [](auto&&... at) { return rotated_head_part(at...); });
  } else {
    place_parts(std::integral_constant<int, 1>{}, [](auto&&... at) { return head_part(at...); });
  }
  __syncthreads();
  Softmax softmax;
#pragma unroll
  for (int i = 0; i < 2 * kChunks; ++i) {
    softmax.set_queries(i % 2, i / 2, load<Eight>(&queries[min(lane / 4 + i % 2 * 8, rows - 1)][i / 2 * 4 + lane % 4]));
  }

  for (int at = begin + warp; at < end; at += Warps) {
    const Eight* mine = page + lane;
    if constexpr (kPageInRegisters) {  // every load is issued at once
      Eight fragments[2 * kFragments];
#pragma unroll
      for (int n = 0; n < 2 * kFragments; ++n) fragments[n] = load<Eight>(mine + 32 * n);
      page = fetch_page(at + Warps);
      softmax.absorb<1>(op, views, at * kPageTokens, [&](int, int n) { return fragments[n]; });
    } else {
      page = fetch_page(at + Warps);
      softmax.absorb<1>(op, views, at * kPageTokens, [&](int, int n) { return load<Eight>(mine + 32 * n); });
    }
  }

  softmax.sum_totals();
#pragma unroll
  for (int lower = 0; lower < 2; ++lower) {
    if (lane / 4 + 8 * lower >= rows) break;
    Partial& partial = of_warps[warp * rows + lane / 4 + 8 * lower];
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      const float2 two{softmax.out[part][2 * lower], softmax.out[part][2 * lower + 1]};
      *reinterpret_cast<float2*>(partial.out + 8 * part + lane % 4 * 2) = two;
    }
    if (lane % 4 == 0) partial.peak = softmax.peak[lower], partial.total = softmax.total[lower];
  }
  __syncthreads();

  Partial* const of_split = of_blocks + ((blockIdx.x * gridDim.y + blockIdx.y) * gridDim.z + split) * 16;
#pragma unroll 2
  for (int i = threadIdx.x; i < rows * kQuads; i += kThreads) {
    const int row = i / kQuads, dim = i % kQuads * 4;
    Merged merged;
    merged.add<Warps>(of_warps + row, rows, Warps, dim);
    if (splits.count == 1) {
      merged.write(Row(op, sequence, kv_head, first_row + row).output(op) + dim);
    } else {
      store(of_split[row].out + dim, merged.out);
      if (dim == 0) of_split[row].peak = merged.peak, of_split[row].total = merged.total;
    }
  }
}

// blockIdx is (sequence, KV head and tile, part of the tile).
__global__ void __launch_bounds__(kMergeThreads, 1)
    merge_splits(const __grid_constant__ Attention op, int tiles, int most, int warps, const Partial* of_blocks) {
  pdl_launch_dependents();
  const Sequence sequence = op.batch.sequence[blockIdx.x];
  const int i = blockIdx.z * kMergeThreads + threadIdx.x, row = i / kQuads, dim = i % kQuads * 4;
  const int first_row = blockIdx.y % tiles * 16;
  const int splits = row < rows_from(op, sequence, first_row) ? Splits(op, sequence, most, warps).count : 0;
  const Partial* const of_splits = of_blocks + (blockIdx.x * gridDim.y + blockIdx.y) * most * 16 + row;
  Real* const out = Row(op, sequence, blockIdx.y / tiles, first_row + row).output(op) + dim;
  pdl_wait();
  if (splits <= 1) return;

  Merged merged;
  if (splits <= 8) {
    merged.add<8>(of_splits, 16, splits, dim);
  } else {
#pragma unroll 1
    for (int first = 0; first < splits; first += 16) merged.add<16>(of_splits + 16 * first, 16, splits - first, dim);
  }
  merged.write(out);
}

}  // namespace

void attention_decode(const Attention& op, bool own_write, Scratch scratch) {
  const int group = op.heads / op.kv_heads, sequences = op.batch.sequences;
  const int most_rows =
      std::min(kDecodeRows, group * (own_write && op.batch.tokens == sequences ? 1 : op.batch.tokens));
  const int tiles = ceil_div(most_rows, 16), tile_rows = std::min(most_rows, 16);
  const int jobs = sequences * op.kv_heads * tiles;
  // Not every sequence can have the most rows, and a block without any ends at once.
  const int busy = std::min(jobs, (op.batch.tokens * group + 15 * sequences) / 16 * op.kv_heads);
  // A few jobs are bound by latency, and are done soonest with a multiprocessor to each block.
  const bool lone = busy <= (kLoneWarps > kSharingWarps ? sm_count / 2 : 32);
  const int blocks = (lone ? 1 : kPageInRegisters && LLMC_SM >= 80 ? 3 : 2) * sm_count;
  const int splits = std::clamp(std::min(blocks / busy, kSplitBlocks / jobs), 1, kMaxSplits);
  const int warps = lone ? kLoneWarps : kSharingWarps, shared_bytes = warps * tile_rows * sizeof(Partial);
  Partial* partials = splits > 1 ? scratch.take<Partial>(jobs * splits * 16) : nullptr;
  dim3 grid(sequences, op.kv_heads * tiles, splits);
  lone ? launch<split_attention<kLoneWarps>, kMaxShared<kLoneWarps>>(grid, 32 * warps, shared_bytes, op, own_write,
                                                                     tiles, partials)
       : launch<split_attention<kSharingWarps>, kMaxShared<kSharingWarps>>(grid, 32 * warps, shared_bytes, op,
                                                                           own_write, tiles, partials);
  grid.z = ceil_div(tile_rows * kQuads, kMergeThreads);
  if (partials) launch<merge_splits>(grid, kMergeThreads, 0, op, tiles, splits, warps, partials);
}

}  // namespace llmc::LLMC_STACK
