// Hopper's attention for sequences with many new tokens, after FlashAttention-3 (Shah et al., 2024).
//
// A block is warp-specialized. A producer warpgroup brings tiles of keys and of values by TMA, a copy for each page.
// Two consumer warpgroups have 64 rows each. The softmax is hidden behind WGMMAs twice over: a consumer computes one
// tile's softmax while the previous tile's P * V runs, and the two take turns to issue (ping-pong).
#include "attention_prefill.cuh"

#if LLMC_WGMMA
#include "pipeline.cuh"
#include "wgmma.cuh"

namespace llmc::LLMC_STACK {
namespace {

constexpr int kConsumerRows = kTileRows / kConsumers;
constexpr int kTileKeys = kCachedDim <= 128 ? 128 : 64;  // as the registers allow
constexpr int kTilePages = kTileKeys / kPageTokens;
constexpr int kHeadBytes = kCachedDim * sizeof(Real);
constexpr int kHalfPageBytes = kPageTokens * kHeadBytes;  // a page's keys, or its values
constexpr int kStageBytes = kTileKeys * kHeadBytes;
constexpr int kQueryBytes = kTileRows * kHeadBytes;
constexpr int kRoom = kMaxSharedPerBlock - 2 * kSwizzleAlignment - kQueryBytes;  // after alignment and mbarriers
constexpr int kStages = std::min(4, kRoom / (2 * kStageBytes));

// Shared memory, in bytes from a 1024-byte boundary. The queries come first, laid out like keys.
using KvPipeline = Pipeline<kStages>;
constexpr int kKeysAt = kQueryBytes, kValuesAt = kKeysAt + kStages * kStageBytes;
constexpr int kBarriersAt = kValuesAt + kStages * kStageBytes;
constexpr int kSharedBytes = kSwizzleAlignment + kBarriersAt + 2 * KvPipeline::kBytes;

// Named barriers, one of each for each consumer. 0 is __syncthreads().
constexpr int kTurnBarrier = 1, kOwnBarrier = kTurnBarrier + kConsumers;

// One warp loads all keys (`half` 0) or all values (1). Its first lanes have a page each.
__device__ __forceinline__ void produce(const Attention& op, const PrefillTile& tile, int kv_head, int half,
                                        unsigned stages, KvPipeline pipeline) {
  const int lane = threadIdx.x % 32;
  for (int page = tile.first_page; page < tile.end_page; page += kTilePages, pipeline.advance()) {
    const Eight* from = cached_page(op, tile.page_id(op, page + lane % kTilePages), kv_head) + half * kPageEights / 2;
    pipeline.producer_acquire();
    if (lane == 0) mbarrier_expect_tx(pipeline.full(), kStageBytes);
    __syncwarp();
    if (lane < kTilePages) {
      tma_load(stages + pipeline.stage * kStageBytes + lane * kHalfPageBytes, from, kHalfPageBytes, pipeline.full());
    }
  }
}

// Where dims from `dim` on lie, in rows that are laid out like keys.
__device__ __forceinline__ unsigned row_address(unsigned rows, int row, int dim) {
  return rows + key_offset(kCachedDim, row, dim) * sizeof(Real);
}

// A consumer norms and rotates its queries into shared memory.
__device__ __forceinline__ void stage_queries(const Attention& op, const Sequence& sequence, int kv_head, int first_row,
                                              unsigned queries) {
  const auto stage = [&](auto count, auto part_of) {  // a thread loads `count` parts at once
#pragma unroll 1
    for (int first = threadIdx.x % kWarpgroupThreads; first < kConsumerRows * kParts;
         first += count * kWarpgroupThreads) {
      Eight parts[count];
#pragma unroll
      for (int n = 0; n < count; ++n) {
        const int i = first + n * kWarpgroupThreads;
        const Row row(op, sequence, kv_head, first_row + i / kParts);
        parts[n] = narrowed(part_of(op, row.token, row.head, i % kParts));
      }
#pragma unroll
      for (int n = 0; n < count; ++n) {
        const int i = first + n * kWarpgroupThreads;
        store(&in_shared<Eight>(row_address(queries, i / kParts, i % kParts * 8)), parts[n]);
      }
    }
  };
  if (rope_only(op)) {
    stage(std::integral_constant<int, kParts % 8 ? 2 : 4>{}, [](auto&&... at) { return rotated_head_part(at...); });
  } else if (norms_by_shuffle(op)) {
    stage(std::integral_constant<int, 2>{}, [](auto&&... at) { return shuffled_head_part(at...); });
  } else {
    stage(std::integral_constant<int, 1>{}, [](auto&&... at) { return any_head_part(at...); });
  }
}

// scores = Q * K^T. Q stays in shared memory: holding it in registers causes spills, and is 4% slower.
__device__ __forceinline__ void issue_scores(float (&scores)[kTileKeys / 8][4], unsigned queries, unsigned keys) {
  const Descriptor a = Descriptor::of<64>(queries, 8 * kHeadBytes), b = Descriptor::of<64>(keys, 8 * kHeadBytes);
  fence_operands(scores);
  wgmma_fence();
#pragma unroll
  for (int step = 0; step < kCachedDim / 16; ++step) {
    const int at = key_offset(kCachedDim, 0, 16 * step) * sizeof(Real);
    wgmma<kTileKeys>(scores, a + at, b + at, step > 0);
  }
  wgmma_commit();
}

// out += P * V, a WGMMA step for each page.
__device__ __forceinline__ void issue_values(float (&out)[kParts][4], Pair (&probabilities)[kTilePages][4],
                                             unsigned values) {
  const Descriptor b = Descriptor::of<32>(values, 8 * kPageTokens * sizeof(Real));
  fence_operands(out), fence_operands(probabilities);
  wgmma_fence();
#pragma unroll
  for (int page = 0; page < kTilePages; ++page) wgmma<kCachedDim>(out, probabilities[page], b + page * kHalfPageBytes);
  wgmma_commit();
}

// A warp writes its 16 rows through their queries' shared memory, so that each store fills whole sectors.
__device__ __forceinline__ void write_rows(const Attention& op, const PrefillTile& tile, int kv_head, int first_row,
                                           unsigned rows, OnlineSoftmax& softmax) {
  const int lane = threadIdx.x % 32;
  softmax.reduce_row_sums();
#pragma unroll
  for (int lower = 0; lower < 2; ++lower) {
    const int head = Row(op, tile.sequence, kv_head, tile.first_row + first_row + lane / 4 + 8 * lower).head;
    const float inverse_sum = __fdividef(1, denominator(op, head, softmax.row_max[lower], softmax.row_sum[lower]));
#pragma unroll
    for (int part = 0; part < kHeadDim / 8; ++part) {
      const float* two = softmax.out[part] + 2 * lower;
      in_shared<unsigned>(row_address(rows, lane / 4 + 8 * lower, 8 * part + lane % 4 * 2)) =
          bits_as<unsigned>(pair_of(two[0] * inverse_sum, two[1] * inverse_sum));
    }
  }
  __syncwarp();
#pragma unroll
  for (int lower = 0; lower < 2; ++lower) {
    const int row = lane / 4 + 8 * lower;
    if (!tile.has_row(op, first_row + row)) break;
    Real* out = Row(op, tile.sequence, kv_head, tile.first_row + first_row + row).output(op);
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      const int dim = 32 * chunk + lane % 4 * 8;
      if (dim < kHeadDim) store(out + dim, load<Eight>(&in_shared<Eight>(row_address(rows, row, dim))));
    }
  }
}

// blockIdx is (KV head, tile). Warpgroup 0 is the producer.
__global__ void __launch_bounds__(kSpecializedThreads, 1) prefill_wgmma_kernel(const __grid_constant__ Attention op) {
  extern __shared__ uint4 unaligned[];
  const unsigned shared = swizzle_aligned(unaligned);
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0), lane = threadIdx.x % 32;  // tells the compiler it is uniform
  const int kv_head = blockIdx.x;
  pdl_launch_dependents();
  const PrefillTile tile(op, blockIdx.y);
  KvPipeline keys{shared + kBarriersAt}, values{shared + kBarriersAt + KvPipeline::kBytes};
  if (threadIdx.x == 0) keys.init(), values.init();
  __syncthreads();
  pdl_wait();
  if (tile.first_row < 0) return;

  if (warp < 4) {
    become_producer();
    if (warp < 2) produce(op, tile, kv_head, warp, shared + (warp ? kValuesAt : kKeysAt), warp ? values : keys);
    return;
  }
  const int consumer = warp / 4 - 1, first_row = tile.first_row + consumer * kConsumerRows;
  const unsigned queries = shared + consumer * kConsumerRows * kHeadBytes;
  const int own_row = warp % 4 * 16 + lane / 4;
  const Mask masks[2] = {Mask(op, tile.sequence, Row(op, tile.sequence, kv_head, first_row + own_row).token),
                         Mask(op, tile.sequence, Row(op, tile.sequence, kv_head, first_row + own_row + 8).token)};
  stage_queries(op, tile.sequence, kv_head, first_row, queries);
  fence_proxy_async();
  named_barrier_sync(kOwnBarrier + consumer, kWarpgroupThreads);
  become_consumer();

  const auto take_turn = [&] { named_barrier_sync(kTurnBarrier + consumer, kConsumers * kWarpgroupThreads); };
  const auto pass_turn = [&] { named_barrier_arrive(kTurnBarrier + 1 - consumer, kConsumers * kWarpgroupThreads); };
  OnlineSoftmax softmax;
  float scores[kTileKeys / 8][4];
  Pair probabilities[kTilePages][4];
  const auto start_scores = [&] { issue_scores(scores, queries, shared + kKeysAt + keys.stage * kStageBytes); };
  const auto finish_scores = [&](int page) {
    fence_operands(scores);
    keys.consumer_release(), keys.advance();
    softmax.weigh(op, masks, page * kPageTokens, scores,
                  [&](int n, int second) { return lane % 4 * 2 + (8 * n + second); });
  };
  const auto round_probabilities = [&] {
#pragma unroll
    for (int page = 0; page < kTilePages; ++page) as_a_fragment(scores + 2 * page, probabilities[page]);
  };
  const auto start_values = [&] {
    values.consumer_wait();
    issue_values(softmax.out, probabilities, shared + kValuesAt + values.stage * kStageBytes);
  };
  const auto finish_values = [&] {
    wgmma_wait<0>();
    fence_operands(softmax.out), fence_operands(probabilities);
    values.consumer_release(), values.advance();
  };

  if (consumer == 1) pass_turn();
  keys.consumer_wait();
  start_scores();
  wgmma_wait<0>();
  finish_scores(tile.first_page);
  round_probabilities();
  if (tile.first_page + kTilePages < tile.end_page) keys.consumer_wait();
#pragma unroll 1
  for (int page = tile.first_page + kTilePages; page < tile.end_page; page += kTilePages) {
    take_turn();
    start_scores();
    start_values();  // of the previous tile
    pass_turn();
    wgmma_wait<1>();
    finish_scores(page);
    // Waiting for the next keys here ends the basic block. Otherwise ptxas moves the wait for P * V above the softmax.
    fence_operands(scores);
    if (page + kTilePages < tile.end_page) keys.consumer_wait();
    finish_values();
    round_probabilities();
    softmax.rescale_out();
  }
  if (consumer == 0) take_turn();  // leaves no arrival pending
  start_values();
  finish_values();

  named_barrier_sync(kOwnBarrier + consumer, kWarpgroupThreads);  // no WGMMA still reads the queries
  write_rows(op, tile, kv_head, (warp - 4) * 16, shared + (warp - 4) * 16 * kHeadBytes, softmax);
}

}  // namespace

void attention_prefill(const Attention& op) {
  const dim3 grid(op.kv_heads, max_prefill_tiles(op));
  launch<prefill_wgmma_kernel, kSharedBytes>(grid, kSpecializedThreads, kSharedBytes, op);
}

}  // namespace llmc::LLMC_STACK

#endif
