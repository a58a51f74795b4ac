// Hopper's attention for sequences with many new tokens, after FlashAttention-3 (Shah et al., 2024).
//
// A block is warp-specialized. A producer warpgroup brings tiles of keys and of values by TMA, a copy for each page.
// Two consumer warpgroups have 64 rows each. The softmax is hidden behind WGMMAs twice over: a consumer computes one
// tile's softmax while the previous tile's P * V runs, and the two take turns to issue (ping-pong).
//
// With a wide head, both consumers have the same 64 rows and compute the same scores, and each has half of the values'
// dims. With a latent one, a stage of keys stays until it has served as the values too.
#include "attention_prefill.cuh"

#if LLMC_WGMMA
#include "pipeline.cuh"
#include "wgmma.cuh"

namespace llmc::LLMC_STACK {
namespace {

constexpr int kConsumerRows = 64, kStagedRows = kTileRows / kConsumers;  // those that it attends with, and prepares
constexpr int kOutDim = kWide ? kCachedValueDim / kConsumers : kCachedValueDim;  // of a consumer
constexpr int kTileKeys = kCachedDim <= 128 ? 128 : kWide ? 32 : 64;  // as the registers and shared memory allow
constexpr int kTilePages = kTileKeys / kPageTokens;
static_assert(kSplitStep % kTilePages == 0);
constexpr int kHeadBytes = kCachedDim * sizeof(Real);
constexpr int kHalfPageBytes = kPageTokens * kHeadBytes;  // a page's keys, or its values
constexpr int kStageBytes = kTileKeys * kHeadBytes;
constexpr int kQueryBytes = kTileRows * kHeadBytes;
constexpr int kRoom = kMaxSharedPerBlock - 2 * kSwizzleAlignment - kQueryBytes;  // after alignment and mbarriers
constexpr int kStages = std::min(4, kRoom / (kPageHalves * kStageBytes));
// A consumer waits for the next tile's keys while it still holds the previous tile's values.
static_assert(kStages >= (kLatent ? 3 : 2));

// Shared memory, in bytes from a 1024-byte boundary. The queries come first, laid out like keys.
using KvPipeline = Pipeline<kStages>;
constexpr int kKeysAt = kQueryBytes, kValuesAt = kKeysAt + (kLatent ? 0 : kStages * kStageBytes);
constexpr int kBarriersAt = kValuesAt + kStages * kStageBytes;
constexpr int kSharedBytes = kSwizzleAlignment + kBarriersAt + 2 * KvPipeline::kBytes;

constexpr int kProducerRegisters = kFp8Cache ? 40 : 24;

// Named barriers, one of each for each consumer. 0 is __syncthreads().
constexpr int kTurnBarrier = 1, kOwnBarrier = kTurnBarrier + kConsumers;

#if LLMC_FP8
// Warps that fill a stage, each an equal share, which it copies 512 codes at a time.
constexpr int kProducers = kLatent && kTileKeys * kCachedDim % (4 * 512) == 0 ? 4 : 2;

// An FP8 cache is widened on its way. A warp copies its codes into the upper half of its share of the stage, and widens
// them from the front, so that it overwrites only those that it has read.
__device__ __forceinline__ void produce_widened(const Attention& op, const PrefillTile& tile, int kv_head, int half,
                                                int share, unsigned stages, KvPipeline pipeline) {
  constexpr int kCodes = kTileKeys * kCachedDim / kProducers, kBatch = kCodes % 1024 ? 2 : 4;
  static_assert(kCodes % 512 == 0 && kPageValues % 512 == 0);
  const int lane = threadIdx.x % 32;
  for (int page = tile.first_page; page < tile.end_page; page += kTilePages, pipeline.advance()) {
    const int page_id = tile.page_id(op, page + lane % kTilePages);
    const unsigned own = stages + pipeline.stage * kStageBytes + share * 2 * kCodes;
    pipeline.producer_acquire();
#pragma unroll 2
    for (unsigned at = 0; at < kCodes; at += 512) {
      const unsigned code = share * kCodes + at;
      const Cached* from = cached_page(op, __shfl_sync(~0u, page_id, code / kPageValues), kv_head);
      cp_async(own + kCodes + at + 16 * lane, from + (half * kPageValues + code % kPageValues + 16 * lane));
    }
    cp_async_commit();
    cp_async_wait<0>();
    __syncwarp();
#pragma unroll 1
    for (int at = 8 * lane; at < kCodes; at += kBatch * 256) {
      uint2 codes[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) codes[i] = in_shared<uint2>(own + kCodes + at + 256 * i);
      __syncwarp();
#pragma unroll
      for (int i = 0; i < kBatch; ++i) store(&in_shared<Eight>(own + 2 * (at + 256 * i)), widened_eight(codes[i]));
    }
    fence_proxy_async();
    __syncwarp();
    if (lane == 0) mbarrier_arrive(pipeline.full());
  }
}
#else
constexpr int kProducers = 1;

// One warp loads all keys (`half` 0) or all values (1). Its first lanes have a page each.
__device__ __forceinline__ void produce(const Attention& op, const PrefillTile& tile, int kv_head, int half,
                                        unsigned stages, KvPipeline pipeline) {
  const int lane = threadIdx.x % 32;
  for (int page = tile.first_page; page < tile.end_page; page += kTilePages, pipeline.advance()) {
    const Cached* from = cached_page(op, tile.page_id(op, page + lane % kTilePages), kv_head) + half * kPageValues;
    pipeline.producer_acquire();
    if (lane == 0) mbarrier_expect_tx(pipeline.full(), kStageBytes);
    __syncwarp();
    if (lane < kTilePages) {
      tma_load(stages + pipeline.stage * kStageBytes + lane * kHalfPageBytes, from, kHalfPageBytes, pipeline.full());
    }
  }
}
#endif

// Where dims from `dim` on lie, in rows that are laid out like keys.
__device__ __forceinline__ unsigned row_address(unsigned rows, int row, int dim) {
  return rows + key_offset(kCachedDim, row, dim) * sizeof(Real);
}

// A consumer norms and rotates its queries into shared memory.
__device__ __forceinline__ void stage_queries(const Attention& op, const Sequence& sequence, int kv_head, int first_row,
                                              unsigned queries) {
  const auto stage = [&](auto count, auto part_of) {  // a thread loads `count` parts at once
#pragma unroll 1
    for (int first = threadIdx.x % kWarpgroupThreads; first < kStagedRows * kParts;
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
__device__ __forceinline__ void issue_values(float (&out)[kOutDim / 8][4], Pair (&probabilities)[kTilePages][4],
                                             unsigned values, int first_dim) {
  constexpr int kChunkBytes = key_offset(kCachedDim, 0, 32) * sizeof(Real);
  const Descriptor b =
      kLatent ? Descriptor::of<64>(values + first_dim / 32 * kChunkBytes, 8 * kHeadBytes)
              : Descriptor::of<32>(values + first_dim * kPageTokens * sizeof(Real), 8 * kPageTokens * sizeof(Real));
  fence_operands(out), fence_operands(probabilities);
  wgmma_fence();
#pragma unroll
  for (int page = 0; page < kTilePages; ++page) {
    if constexpr (kLatent) {
      wgmma_transposed<kOutDim, kChunkBytes>(out, probabilities[page], b + page * kHalfPageBytes);
    } else {
      wgmma<kOutDim>(out, probabilities[page], b + page * kHalfPageBytes);
    }
  }
  wgmma_commit();
}

// A warp writes its 16 rows through their queries' shared memory, so that each store fills whole sectors.
__device__ __forceinline__ void write_rows(const Attention& op, const PrefillTile& tile, int kv_head, int first_row,
                                           int first_dim, unsigned shared, OnlineSoftmax<kOutDim / 8>& softmax) {
  constexpr int kDims = std::min(kOutDim, kValueDim);
  const unsigned rows = row_address(shared, first_row, first_dim);
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int lower = 0; lower < 2; ++lower) {
    const int head = Row(op, tile.sequence, kv_head, tile.first_row + first_row + lane / 4 + 8 * lower).head;
    const float inverse_sum = __fdividef(1, denominator(op, head, softmax.row_max[lower], softmax.row_sum[lower]));
#pragma unroll
    for (int part = 0; part < kDims / 8; ++part) {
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
    Real* out = Row(op, tile.sequence, kv_head, tile.first_row + first_row + row).output(op) + first_dim;
#pragma unroll
    for (int chunk = 0; chunk < kOutDim / 32; ++chunk) {
      const int dim = 32 * chunk + lane % 4 * 8;
      if (dim < kDims) store(out + dim, load<Eight>(&in_shared<Eight>(row_address(rows, row, dim))));
    }
  }
}

// Warpgroup 0 is the producer.
__global__ void __launch_bounds__(kSpecializedThreads, 1)
    prefill_wgmma_kernel(const __grid_constant__ Attention op, Partial* partials) {
  extern __shared__ uint4 unaligned[];
  const unsigned shared = swizzle_aligned(unaligned);
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0), lane = threadIdx.x % 32;  // tells the compiler it is uniform
  const int kv_head = blockIdx.x % op.kv_heads;
  pdl_launch_dependents();
  const PrefillTile tile(op, gridDim.y, blockIdx.y);
  if (tile.first_row < 0) return tile.leave();
  KvPipeline keys{shared + kBarriersAt}, values{shared + kBarriersAt + (kLatent ? 0 : KvPipeline::kBytes)};
  if (threadIdx.x == 0) keys.init(kProducers);
  if (threadIdx.x == 0 && !kLatent) values.init(kProducers);
  __syncthreads();
  pdl_wait();

  if (warp < 4) {
    become_producer<kProducerRegisters>();
    const int half = warp % kPageHalves;
    const unsigned stages = shared + (half ? kValuesAt : kKeysAt);
    if (warp >= kProducers * kPageHalves) return;
#if LLMC_FP8
    produce_widened(op, tile, kv_head, half, warp / kPageHalves, stages, half ? values : keys);
#else
    produce(op, tile, kv_head, half, stages, half ? values : keys);
#endif
    return;
  }
  const int consumer = warp / 4 - 1, first_dim = kWide ? consumer * kOutDim : 0;
  const int rows_before = kWide ? 0 : consumer * kConsumerRows, first_row = tile.first_row + rows_before;
  const unsigned queries = shared + rows_before * kHeadBytes;
  const auto sync_readers = [&] {  // of the same queries
    named_barrier_sync(kOwnBarrier + (kWide ? 0 : consumer), (kWide ? kConsumers : 1) * kWarpgroupThreads);
  };
  const int own_row = warp % 4 * 16 + lane / 4;
  const Mask masks[2] = {Mask(op, tile.sequence, Row(op, tile.sequence, kv_head, first_row + own_row).token),
                         Mask(op, tile.sequence, Row(op, tile.sequence, kv_head, first_row + own_row + 8).token)};
  stage_queries(op, tile.sequence, kv_head, tile.first_row + consumer * kStagedRows,
                shared + consumer * kStagedRows * kHeadBytes);
  fence_proxy_async();
  sync_readers();
  become_consumer<kProducerRegisters>();

  const auto take_turn = [&] { named_barrier_sync(kTurnBarrier + consumer, kConsumers * kWarpgroupThreads); };
  const auto pass_turn = [&] { named_barrier_arrive(kTurnBarrier + 1 - consumer, kConsumers * kWarpgroupThreads); };
  OnlineSoftmax<kOutDim / 8> softmax;
  float scores[kTileKeys / 8][4];
  Pair probabilities[kTilePages][4];
  const auto start_scores = [&] { issue_scores(scores, queries, shared + kKeysAt + keys.stage * kStageBytes); };
  const auto finish_scores = [&](int page) {
    fence_operands(scores);
    if (!kLatent) keys.consumer_release();
    keys.advance();
    softmax.weigh(op, masks, page * kPageTokens, scores,
                  [&](int n, int second) { return lane % 4 * 2 + (8 * n + second); });
  };
  const auto round_probabilities = [&] {
#pragma unroll
    for (int page = 0; page < kTilePages; ++page) as_a_fragment(scores + 2 * page, probabilities[page]);
  };
  const auto start_values = [&] {
    values.consumer_wait();
    issue_values(softmax.out, probabilities, shared + kValuesAt + values.stage * kStageBytes, first_dim);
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

  softmax.reduce_row_sums();
  if (tile.splits > 1) {
    write_partials(partials, rows_before + own_row, softmax,
                   [&](int part) { return first_dim + lane % 4 * 2 + 8 * part; });
    return;
  }
  sync_readers();  // no WGMMA still reads the queries
  write_rows(op, tile, kv_head, rows_before + warp % 4 * 16, first_dim, shared, softmax);
}

}  // namespace

void attention_prefill(const Attention& op, Scratch scratch) {
  launch_prefill(op, scratch, [&](dim3 grid, Partial* partials) {
    launch<prefill_wgmma_kernel, kSharedBytes>(grid, kSpecializedThreads, kSharedBytes, op, partials);
  });
}

}  // namespace llmc::LLMC_STACK

#endif
