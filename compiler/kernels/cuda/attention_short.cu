// Attention for sequences with few new tokens, which is bound by reading the cache. A sequence's pages are split over
// blocks and then over warps, which read them straight into registers. A second kernel merges the splits.
#include <algorithm>
#include <type_traits>

#include "attention.cuh"

namespace llmc::LLMC_STACK {
namespace {

constexpr int kWarps = kCachedDim > 128 ? 2 : 4;
constexpr int kThreads = 32 * kWarps;
constexpr int kSplitBlocks = 512;  // the most that write partial results
constexpr int kMaxSplits = 32;     // a lane to each
constexpr bool kPageInRegisters = kPageEights * sizeof(Eight) <= 8192;

// A row's softmax over some of the pages, not yet divided by its total.
struct alignas(16) Partial {
  float out[kCachedDim];
  float peak, total;
};

// How the pages that a sequence sees are shared out, among at most `most` splits.
struct Splits {
  int first_page, end_page, share, count;

  __device__ __forceinline__ Splits(const Attention& op, const Sequence& sequence, int most)
      : first_page(first_page_seen(op, sequence, sequence.first_token)),
        end_page((sequence.length + kPageTokens - 1) / kPageTokens),
        share(max(kWarps, (end_page - first_page + most - 1) / most)),
        count((end_page - first_page + share - 1) / share) {}
};

// The sequence's rows in the tile that starts at `first_row`; not positive if it has none, or is not short.
__device__ __forceinline__ int rows_from(const Attention& op, const Sequence& sequence, int first_row) {
  const int rows = sequence.count * (op.heads / op.kv_heads);
  return rows > kShortRows ? 0 : min(16, rows - first_row);
}

struct Merged {
  float4 out;
  float peak, total;
};

// Four dims of a row, over the warps' partials, which lie `stride` apart.
__device__ __forceinline__ Merged merge_warps(const Partial* partials, int stride, int dim) {
  Merged merged{{}, -1e30f, 0};
#pragma unroll
  for (int i = 0; i < kWarps; ++i) {
    const float4 out = load<float4>(partials[i * stride].out + dim);
    const float2 state = *reinterpret_cast<const float2*>(&partials[i * stride].peak);
    const float peak = fmaxf(merged.peak, state.x);
    const float a = Softmax::power_of_2(merged.peak - peak), b = Softmax::power_of_2(state.x - peak);
    const float4 old = merged.out;
    merged = {{a * old.x + b * out.x, a * old.y + b * out.y, a * old.z + b * out.z, a * old.w + b * out.w},
              peak,
              a * merged.total + b * state.y};
  }
  return merged;
}

// blockIdx is (sequence, KV head and tile of 16 rows, split).
__global__ void __launch_bounds__(kThreads, kPageInRegisters ? 3 : 1)
    split_attention(const __grid_constant__ Attention op, bool own_write, int tiles, Partial* of_blocks) {
  extern __shared__ uint4 shared[];
  __shared__ Eight queries[16][kParts + 4];
  Partial* const of_warps = reinterpret_cast<Partial*>(shared);
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const int kv_head = blockIdx.y / tiles, first_row = blockIdx.y % tiles * 16, split = blockIdx.z;
  let_next_start();

  const Sequence sequence = op.batch.sequence[blockIdx.x];
  const int rows = rows_from(op, sequence, first_row);
  const Splits splits(op, sequence, gridDim.z);
  if (rows <= 0 || split >= splits.count) {
    if (blockIdx.x + blockIdx.y + blockIdx.z == 0) await_inputs();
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
  await_inputs();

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
    place_parts(std::integral_constant<int, 4>{}, [](auto&&... at) { return rotated_head_part(at...); });
  } else {
    place_parts(std::integral_constant<int, 1>{}, [](auto&&... at) { return head_part(at...); });
  }
  __syncthreads();
  Softmax softmax;
#pragma unroll
  for (int i = 0; i < 2 * kChunks; ++i) {
    softmax.set_queries(i % 2, i / 2, load<Eight>(&queries[min(lane / 4 + i % 2 * 8, rows - 1)][i / 2 * 4 + lane % 4]));
  }

  for (int at = begin + warp; at < end; at += kWarps) {
    const Eight* mine = page + lane;
    if constexpr (kPageInRegisters) {  // every load is issued at once
      Eight fragments[2 * kFragments];
#pragma unroll
      for (int n = 0; n < 2 * kFragments; ++n) fragments[n] = load<Eight>(mine + 32 * n);
      page = fetch_page(at + kWarps);
      softmax.absorb<1>(op, views, at * kPageTokens, [&](int, int n) { return fragments[n]; });
    } else {
      page = fetch_page(at + kWarps);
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
  for (int i = threadIdx.x; i < rows * kHeadDim / 4; i += kThreads) {
    const int row = i / (kHeadDim / 4), dim = i % (kHeadDim / 4) * 4;
    const Merged merged = merge_warps(of_warps + row, rows, dim);
    if (splits.count == 1) {
      Pair* out = reinterpret_cast<Pair*>(Row(op, sequence, kv_head, first_row + row).output(op) + dim);
      const float share = 1 / merged.total;
      out[0] = pair_of(merged.out.x * share, merged.out.y * share);
      out[1] = pair_of(merged.out.z * share, merged.out.w * share);
    } else {
      store(of_split[row].out + dim, merged.out);
      if (dim == 0) of_split[row].peak = merged.peak, of_split[row].total = merged.total;
    }
  }
}

// blockIdx is (sequence, KV head and tile, row of the tile), and a thread has one dim.
__global__ void merge_splits(const __grid_constant__ Attention op, int tiles, int most, const Partial* of_blocks) {
  let_next_start();
  const Sequence sequence = op.batch.sequence[blockIdx.x];
  const int first_row = blockIdx.y % tiles * 16, row = blockIdx.z, lane = threadIdx.x % 32;
  const int splits = row < rows_from(op, sequence, first_row) ? Splits(op, sequence, most).count : 0;
  const Partial* const of_splits = of_blocks + (blockIdx.x * gridDim.y + blockIdx.y) * most * 16 + row;
  Real* const out = Row(op, sequence, blockIdx.y / tiles, first_row + row).output(op);
  await_inputs();
  if (splits <= 1) return;

  const float2 state = lane < splits ? *reinterpret_cast<const float2*>(&of_splits[lane * 16].peak) : float2{-1e30f, 0};
  float values[kMaxSplits], peak = state.x, sum = 0;
#pragma unroll
  for (int i = 0; i < kMaxSplits; ++i)
    values[i] = i < splits && threadIdx.x < kHeadDim ? of_splits[i * 16].out[threadIdx.x] : 0;
#pragma unroll
  for (int distance = 16; distance; distance /= 2) peak = fmaxf(peak, __shfl_xor_sync(~0u, peak, distance));
  const float weight = Softmax::power_of_2(state.x - peak), total = lanes_sum<32>(weight * state.y);
#pragma unroll
  for (int i = 0; i < kMaxSplits; ++i) sum += values[i] * __shfl_sync(~0u, weight, i);
  if (threadIdx.x < kHeadDim) out[threadIdx.x] = Real(__fdividef(sum, total));
}

}  // namespace

void attend_short(const Attention& op, bool own_write, Scratch scratch) {
  const int tokens = own_write && op.batch.tokens == op.batch.sequences ? 1 : op.batch.tokens;
  const int most_rows = std::min(kShortRows, op.heads / op.kv_heads * tokens);
  const int tiles = ceil_div(most_rows, 16), tile_rows = std::min(most_rows, 16);
  const int jobs = op.batch.sequences * op.kv_heads * tiles;
  // A few jobs are bound by latency, and are done soonest with a multiprocessor to each block.
  const int blocks = std::min((jobs <= 32 ? 1 : 2) * multiprocessors, kSplitBlocks);
  const int splits = std::clamp(blocks / jobs, 1, kMaxSplits);
  Partial* partials = splits > 1 ? scratch.take<Partial>(jobs * splits * 16) : nullptr;
  launch<split_attention>(dim3(op.batch.sequences, op.kv_heads * tiles, splits), kThreads,
                          kWarps * tile_rows * sizeof(Partial), op, own_write, tiles, partials);
  if (!partials) return;
  launch<merge_splits>(dim3(op.batch.sequences, op.kv_heads * tiles, tile_rows), kCachedDim, 0, op, tiles, splits,
                       partials);
}

}  // namespace llmc::LLMC_STACK
