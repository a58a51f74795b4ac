// Attention for sequences with many new tokens, which is bound by the tensor cores. As in FlashAttention-2, a block has
// 128 rows, 16 to a warp, and the pages come through a double buffer in shared memory.
#include <algorithm>

#include "attention.cuh"

namespace llmc::LLMC_STACK {
namespace {

constexpr int kWarps = 8;
constexpr int kThreads = 32 * kWarps;
constexpr int kRows = 16 * kWarps;
constexpr int kPageBytes = kPageEights * sizeof(Eight);
constexpr int kPages = std::clamp((32 << 10) / kPageBytes, 1, 4);

// blockIdx is (KV head, tile), the tiles of all sequences being counted together. There may be tiles to spare.
__global__ void __launch_bounds__(kThreads) prefill_kernel(const __grid_constant__ Attention op) {
  extern __shared__ uint4 shared[];
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, kv_head = blockIdx.x, group = op.heads / op.kv_heads;
  pdl_launch_dependents();

  Sequence sequence;
  int first_row = -1;
  for (int i = 0, tile = blockIdx.y; i < op.batch.sequences && first_row < 0; ++i) {
    sequence = op.batch.sequence[i];
    const int tiles = sequence.count * group > kDecodeRows ? (sequence.count * group + kRows - 1) / kRows : 0;
    if (tile < tiles) first_row = (tiles - 1 - tile) * kRows;  // the longest tiles start first
    tile -= tiles;
  }
  pdl_wait();
  if (first_row < 0) return;

  const auto last_index = [&](int row) { return Mask(op, sequence, Row(op, sequence, kv_head, row).token).last; };
  const int begin = first_page_seen(op, sequence, Row(op, sequence, kv_head, first_row).token);
  const int end = last_index(first_row + kRows - 1) / kPageTokens + 1;
  const int32_t* table = op.batch.pages + sequence.first_page;
  const unsigned buffers = shared_address(shared);
  const auto stage_pages = [&](int buffer, int first) {
    if (first < end) {
#pragma unroll
      for (int i = 0; i < kPages; ++i) {  // past the end, the last page is repeated and masked
        const uint4* page = reinterpret_cast<const uint4*>(cached_page(op, table[min(first + i, end - 1)], kv_head));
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

  const int own_row = first_row + 16 * warp + lane / 4;
  const Row rows[2] = {Row(op, sequence, kv_head, own_row), Row(op, sequence, kv_head, own_row + 8)};
  const Mask masks[2] = {Mask(op, sequence, rows[0].token), Mask(op, sequence, rows[1].token)};
  const int warp_end = last_index(first_row + 16 * warp + 15) / kPageTokens + 1;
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
  OnlineSoftmax softmax;
#pragma unroll
  for (int i = 0; i < 2 * kChunks; ++i) softmax.set_queries(i % 2, i / 2, queries[i]);

  for (int first = begin, buffer = 0; first < end; first += kPages, buffer ^= 1) {
    cp_async_wait<0>();
    __syncthreads();  // these pages have arrived, and every warp is done with the other buffer
    stage_pages(buffer ^ 1, first + kPages);
    if (first >= warp_end) continue;
    const Eight* mine = reinterpret_cast<const Eight*>(shared) + buffer * kPages * kPageEights + lane;
    softmax.update<kPages>(op, masks, first * kPageTokens,
                           [&](int page, int n) { return load<Eight>(mine + page * kPageEights + 32 * n); });
  }

  softmax.reduce_row_sums();
#pragma unroll
  for (int lower = 0; lower < 2; ++lower) {
    if (own_row + 8 * lower >= sequence.count * group) break;
    Pair* out = reinterpret_cast<Pair*>(rows[lower].output(op)) + lane % 4;
    const float inverse_sum = 1 / softmax.row_sum[lower];
#pragma unroll
    for (int part = 0; part < kHeadDim / 8; ++part) {
      out[4 * part] =
          pair_of(softmax.out[part][2 * lower] * inverse_sum, softmax.out[part][2 * lower + 1] * inverse_sum);
    }
  }
}

}  // namespace

void attention_prefill(const Attention& op) {
  const int rows = op.batch.tokens * (op.heads / op.kv_heads);
  const int tiles = rows / kRows + std::min(op.batch.sequences, rows / kDecodeRows);
  constexpr int kShared = 2 * kPages * kPageBytes;
  launch<prefill_kernel, kShared>(dim3(op.kv_heads, tiles), kThreads, kShared, op);
}

}  // namespace llmc::LLMC_STACK
