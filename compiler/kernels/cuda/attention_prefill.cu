// Attention for sequences with many new tokens, which is bound by the tensor cores. As in FlashAttention-2, a block has
// 128 rows, 16 to a warp, and the pages come through a double buffer in shared memory. Hopper has its own kernel.
#include "attention_prefill.cuh"

#if !LLMC_WGMMA

namespace llmc::LLMC_STACK {
namespace {

constexpr int kWarps = kTileRows / 16;
constexpr int kThreads = 32 * kWarps;
constexpr int kPageBytes = kPageEights * sizeof(Eight);
constexpr int kPages = std::clamp((32 << 10) / kPageBytes, 1, 4);

// blockIdx is (KV head, tile).
__global__ void __launch_bounds__(kThreads) prefill_kernel(const __grid_constant__ Attention op) {
  extern __shared__ uint4 shared[];
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, kv_head = blockIdx.x;
  pdl_launch_dependents();

  const PrefillTile tile(op, blockIdx.y);
  pdl_wait();
  if (tile.first_row < 0) return;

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
  stage_pages(0, begin);

  const int own_row = 16 * warp + lane / 4;
  const Row rows[2] = {Row(op, sequence, kv_head, tile.first_row + own_row),
                       Row(op, sequence, kv_head, tile.first_row + own_row + 8)};
  const Mask masks[2] = {Mask(op, sequence, rows[0].token), Mask(op, sequence, rows[1].token)};
  const int warp_end = tile.end_page_of(op, 16 * warp + 15);
  Eight queries[2 * kChunks];
  const auto read_queries = [&](auto part_of) {
#pragma unroll
    for (int i = 0; i < 2 * kChunks; ++i) {
      queries[i] = narrowed(part_of(op, rows[i % 2].token, rows[i % 2].head, i / 2 * 4 + lane % 4));
    }
  };
  if (rope_only(op)) {
    read_queries([](auto&&... at) { return rotated_head_part(at...); });
  } else {
    read_queries([](auto&&... at) { return any_head_part(at...); });
  }
  WarpAttention softmax;
#pragma unroll
  for (int i = 0; i < 2 * kChunks; ++i) softmax.set_queries(i % 2, i / 2, queries[i]);

  for (int first = begin, buffer = 0; first < end; first += kPages, buffer ^= 1) {
    cp_async_wait<0>();
    __syncthreads();  // these pages have arrived, and every warp is done with the other buffer
    stage_pages(buffer ^ 1, first + kPages);
    if (first >= warp_end) continue;
    const PageFragments pages{reinterpret_cast<const Eight*>(shared) + buffer * kPages * kPageEights};
    softmax.attend<kPages>(op, masks, first * kPageTokens, pages);
  }

  softmax.reduce_row_sums();
#pragma unroll
  for (int lower = 0; lower < 2; ++lower) {
    if (!tile.has_row(op, own_row + 8 * lower)) break;
    Pair* out = reinterpret_cast<Pair*>(rows[lower].output(op)) + lane % 4;
    const float inverse_sum = 1 / denominator(op, rows[lower].head, softmax.row_max[lower], softmax.row_sum[lower]);
#pragma unroll
    for (int part = 0; part < kHeadDim / 8; ++part) {
      out[4 * part] =
          pair_of(softmax.out[part][2 * lower] * inverse_sum, softmax.out[part][2 * lower + 1] * inverse_sum);
    }
  }
}

}  // namespace

void attention_prefill(const Attention& op) {
  constexpr int kShared = 2 * kPages * kPageBytes;
  launch<prefill_kernel, kShared>(dim3(op.kv_heads, max_prefill_tiles(op)), kThreads, kShared, op);
}

}  // namespace llmc::LLMC_STACK

#endif
