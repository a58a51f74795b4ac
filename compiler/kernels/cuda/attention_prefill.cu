// Attention for sequences with many new tokens, which is bound by the tensor cores. As in FlashAttention-2, a block has
// 128 rows, 16 to a warp, and the pages come through a double buffer in shared memory. Hopper has its own kernel.
//
// A wide head has 32 rows, 16 to a team of four warps. Its pages are too large for that buffer, and come through L1.
#include "attention_prefill.cuh"
#include "attention_warp.cuh"

#if !LLMC_WGMMA

namespace llmc::LLMC_STACK {
namespace {

constexpr int kSlices = kWide ? 4 : 1, kWarps = kTileRows / 16 * kSlices;
constexpr int kThreads = 32 * kWarps;
constexpr int kPages = std::clamp<int>((32 << 10) / (2 * kPageValues * sizeof(Real)), 1, 4);
static_assert((!kWide || kPages == 1) && kSplitStep % kPages == 0);
using Own = Slice<kSlices>;

__global__ void __launch_bounds__(kThreads) prefill_kernel(const __grid_constant__ Attention op, Partial* partials) {
  extern __shared__ uint4 shared[];
  const int team = Own::team(), lane = threadIdx.x % 32, kv_head = blockIdx.x % op.kv_heads;
  pdl_launch_dependents();

  const PrefillTile tile(op, gridDim.y, blockIdx.y);
  if (tile.first_row < 0) return tile.leave();
  pdl_wait();

  const Sequence& sequence = tile.sequence;
  const int begin = tile.first_page, end = tile.end_page;
  const unsigned buffers = shared_address(shared);
  const auto stage_pages = [&](int buffer, int first) {
    if (first < end) {
#pragma unroll
      for (int i = 0; i < kPages; ++i) {
        const uint4* page = reinterpret_cast<const uint4*>(cached_page(op, tile.page_id(op, first + i), kv_head));
        const unsigned to = buffers + (buffer * kPages + i) * kPageBytes;
#pragma unroll
        for (int pass = 0; pass < (kPageBytes / 16 + kThreads - 1) / kThreads; ++pass) {
          const int at = pass * kThreads + threadIdx.x;
          if (at < kPageBytes / 16) cp_async(to + 16 * at, page + at);
        }
      }
    }
    cp_async_commit();
  };
  if (!kWide) stage_pages(0, begin);

  const int own_row = 16 * team + lane / 4;
  const Row rows[2] = {Row(op, sequence, kv_head, tile.first_row + own_row),
                       Row(op, sequence, kv_head, tile.first_row + own_row + 8)};
  const Mask masks[2] = {Mask(op, sequence, rows[0].token), Mask(op, sequence, rows[1].token)};
  const int team_end = min(end, tile.end_page_of(op, 16 * team + 15));
  WarpAttention<kSlices, kWarps> softmax;
  Eight queries[2 * Own::kKeyChunks];
  const auto read_queries = [&](auto part_of) {
#pragma unroll
    for (int i = 0; i < 2 * Own::kKeyChunks; ++i) queries[i] = narrowed(part_of(i % 2, softmax.query_part(i / 2)));
  };
  if (rope_only(op)) {
    read_queries([&](int row, int part) { return rotated_head_part(op, rows[row].token, rows[row].head, part); });
  } else {
    const float scales[2] = {inverse_rms<4>(op, rows[0].token, rows[0].head),
                             inverse_rms<4>(op, rows[1].token, rows[1].head)};
    read_queries(
        [&](int row, int part) { return any_head_part(op, rows[row].token, rows[row].head, part, scales[row]); });
  }
#pragma unroll
  for (int i = 0; i < 2 * Own::kKeyChunks; ++i) softmax.set_queries(i % 2, i / 2, queries[i]);

  if constexpr (kWide) {
    const Cached* next = cached_page(op, tile.page_id(op, begin), kv_head);
    for (int at = begin; at < team_end; ++at) {
      using Fragments = std::conditional_t<sizeof(Real) == 2, LoadedFragments<kSlices>, PageFragments<kSlices>>;
      const Fragments page{PageFragments<kSlices>{next}};
      next = cached_page(op, tile.page_id(op, at + 1), kv_head);
      for (int i = threadIdx.x * 128; i < kPageBytes; i += kThreads * 128)
        prefetch_l1(reinterpret_cast<const char*>(next) + i);
      softmax.attend<kPages>(op, masks, at * kPageTokens, page);
    }
  } else {
    for (int first = begin, buffer = 0; first < end; first += kPages, buffer ^= 1) {
      cp_async_wait<0>();
      __syncthreads();  // these pages have arrived, and every warp is done with the other buffer
      stage_pages(buffer ^ 1, first + kPages);
      if (first >= team_end) continue;
      const PageFragments<kSlices> pages{reinterpret_cast<const Cached*>(shared + buffer * kPages * kPageBytes / 16)};
      softmax.attend<kPages>(op, masks, first * kPageTokens, pages);
    }
  }

  softmax.reduce_row_sums();
  if (tile.splits > 1)
    return write_partials(partials, own_row, softmax, [&](int part) { return softmax.out_dim(part); });
#pragma unroll
  for (int lower = 0; lower < 2; ++lower) {
    if (!tile.has_row(op, own_row + 8 * lower)) break;
    Real* out = rows[lower].output(op);
    const float inverse_sum = 1 / denominator(op, rows[lower].head, softmax.row_max[lower], softmax.row_sum[lower]);
#pragma unroll
    for (int part = 0; part < Own::kValueParts; ++part) {
      const int dim = softmax.out_dim(part);
      if (kValueDim < kCachedValueDim && dim >= kValueDim) continue;
      *reinterpret_cast<Pair*>(out + dim) =
          pair_of(softmax.out[part][2 * lower] * inverse_sum, softmax.out[part][2 * lower + 1] * inverse_sum);
    }
  }
}

}  // namespace

void attention_prefill(const Attention& op, Scratch scratch) {
  constexpr int kShared = kWide ? 0 : 2 * kPages * kPageBytes;
  launch_prefill(op, scratch, [&](dim3 grid, Partial* partials) {
    launch<prefill_kernel, kShared + kTeamBytes<kSlices, kWarps>>(grid, kThreads, kShared, op, partials);
  });
}

}  // namespace llmc::LLMC_STACK

#endif
