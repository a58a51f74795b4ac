// How both prefill kernels divide a step into tiles of rows, one for each block and KV head.
//
// A short chunk has too few tiles for the SMs. If its context is long, that is split over blocks, as in decoding.
#pragma once

#include <algorithm>

#include "attention_merge.cuh"

namespace llmc::LLMC_STACK {

constexpr int kTileRows = !kWide ? 128 : kWgmma ? 64 : 32;

constexpr int kMaxPrefillSplits = 16;
constexpr int kMergeBlocks = 8;      // for each tile; most contexts are not split, and then more only take longer
constexpr int kMaxSplitTiles = 256;  // bounds the scratch memory for partial results
constexpr int kSplitPages = 48;      // a split has at least so many, which outweighs merging it
constexpr int kSplitStep = 24;       // and a multiple of this, as is each kernel's number of pages at a time

struct PrefillTile {
  Sequence sequence;
  int first_row = -1;        // negative if the step has no such tile
  int first_page, end_page;  // the part of the sequence's page table that the rows see, or a split of it
  int splits = 1;

  // Tiles are counted through all sequences, and backwards in each, so that the longest start first. The whole warp
  // searches, 32 sequences at a time.
  __device__ __forceinline__ PrefillTile(const Attention& op, int max_splits, int split) {
    const int lane = threadIdx.x % 32, group = op.heads / op.kv_heads;
    int tile = blockIdx.x / op.kv_heads;
    for (int first = 0; first < op.batch.sequences; first += 32) {
      const int rows = first + lane < op.batch.sequences ? op.batch.sequence[first + lane].count * group : 0;
      const int end_tile = warp_prefix_sum(rows > kDecodeRows ? (rows + kTileRows - 1) / kTileRows : 0);
      if (const unsigned reached = __ballot_sync(~0u, tile < end_tile)) {
        const int owner = __ffs(reached) - 1;
        sequence = op.batch.sequence[first + owner];
        first_row = (__shfl_sync(~0u, end_tile, owner) - 1 - tile) * kTileRows;
        first_page = first_page_seen(op, sequence, Row(op, sequence, 0, first_row).token);
        end_page = end_page_of(op, kTileRows - 1);
        take_split(max_splits, split);
        return;
      }
      tile -= __shfl_sync(~0u, end_tile, 31);
    }
  }

  __device__ __forceinline__ void take_split(int max_splits, int split) {
    if (max_splits == 1) return;
    const int pages = end_page - first_page;
    const int each = max(kSplitPages, (pages + max_splits * kSplitStep - 1) / (max_splits * kSplitStep) * kSplitStep);
    splits = (pages + each - 1) / each;
    first_page += split * each, end_page = min(end_page, first_page + each);
    if (split >= splits) first_row = -1;
  }

  // A block with nothing to do makes way for the next at once, but for the one that every kernel must have wait.
  __device__ __forceinline__ static void leave() {
    if (blockIdx.x + blockIdx.y == 0) pdl_wait();
  }

  // One past the last page that the tile's rows up to `row` see.
  __device__ __forceinline__ int end_page_of(const Attention& op, int row) const {
    return Mask(op, sequence, Row(op, sequence, 0, first_row + row).token).last / kPageTokens + 1;
  }
  __device__ __forceinline__ bool has_row(const Attention& op, int row) const {
    return first_row + row < sequence.count * (op.heads / op.kv_heads);
  }
  // Past the end, the last page is repeated. Masks hide it there.
  __device__ __forceinline__ int page_id(const Attention& op, int page) const {
    return op.batch.pages[sequence.first_page + min(page, end_page - 1)];
  }
};

// A lane's share of a split's results for `row` and `row` + 8. It has the dims from dim_of(part) in out[part].
template <int Parts, class DimOf>
__device__ __forceinline__ void write_partials(Partial* partials, int row, const OnlineSoftmax<Parts>& softmax,
                                               DimOf dim_of) {
#pragma unroll
  for (int lower = 0; lower < 2; ++lower) {
    Partial& partial = partials[(blockIdx.x * gridDim.y + blockIdx.y) * kTileRows + row + 8 * lower];
#pragma unroll
    for (int part = 0; part < Parts; ++part) {
      const float2 two{softmax.out[part][2 * lower], softmax.out[part][2 * lower + 1]};
      *reinterpret_cast<float2*>(partial.out + dim_of(part)) = two;
    }
    if (dim_of(0) == 0) partial.row_max = softmax.row_max[lower], partial.row_sum = softmax.row_sum[lower];
  }
}

// blockIdx is (tile and KV head, part of the tile).
static __global__ void __launch_bounds__(kMergeThreads, 1)
    merge_prefill_splits(const __grid_constant__ Attention op, int max_splits, const Partial* partials) {
  pdl_launch_dependents();
  const PrefillTile tile(op, max_splits, 0);
  if (tile.first_row < 0 || tile.splits == 1) return tile.leave();
  pdl_wait();
#pragma unroll 1
  for (int i = blockIdx.y * kMergeThreads + threadIdx.x; i < kTileRows * kQuads; i += kMergeBlocks * kMergeThreads) {
    const int row = i / kQuads, dim = i % kQuads * 4;
    if (!tile.has_row(op, row)) break;
    const Partial* first = partials + blockIdx.x * max_splits * kTileRows + row;
    Merged merged;
    tile.splits <= 4 ? merged.add<4>(first, kTileRows, tile.splits, dim)
                     : merged.add<kMaxPrefillSplits>(first, kTileRows, tile.splits, dim);
    const Row own(op, tile.sequence, blockIdx.x % op.kv_heads, tile.first_row + row);
    merged.write(op, own.head, own.output(op) + dim);
  }
}

// Calls launch_tiles(grid, partials), where blockIdx is (tile and KV head, split), and merges the splits.
template <class Launch>
void launch_prefill(const Attention& op, Scratch scratch, Launch launch_tiles) {
  // Only the device knows the sequences' sizes. These are at least as many tiles as the step has, and as one can have.
  const int group = op.heads / op.kv_heads, rows = op.batch.tokens * group;
  const int blocks = op.kv_heads * (rows / kTileRows + std::min(op.batch.sequences, rows / kDecodeRows));
  const int longest = rows - (op.batch.sequences - 1) * group;
  const int most = longest > kDecodeRows ? sm_count / (op.kv_heads * ceil_div(longest, kTileRows)) : 1;
  const int splits = std::clamp(std::min(most, kMaxSplitTiles / blocks), 1, kMaxPrefillSplits);
  Partial* partials = splits > 1 ? scratch.take<Partial>(blocks * splits * kTileRows) : nullptr;
  launch_tiles(dim3(blocks, splits), partials);
  if (partials) launch<merge_prefill_splits>(dim3(blocks, kMergeBlocks), kMergeThreads, 0, op, splits, partials);
}

}  // namespace llmc::LLMC_STACK
