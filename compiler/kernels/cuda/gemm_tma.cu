// Hopper's GEMM for many tokens and a quantized matrix: persistent, warp-specialized, and dequantizing in registers.
//
// A block computes 256 rows for 32 to 128 tokens at a time. The producer brings the inputs by TMA, one copy for
// each stage. Each of the eight consumer warps has a strip of weights that no other needs, so it has a cp.async
// pipeline of its own, and dequantizes one band while the other band's WGMMAs run. With 4-bit weights, 256 rows for 128
// tokens read a third less from L2 than 128 rows for 256 tokens would.
#include "gemm.cuh"

#if LLMC_WGMMA
#include <cuda/atomic>
#include <type_traits>

#include "gemm_epilogue.cuh"
#include "gemm_scheduler.cuh"
#include "pipeline.cuh"

namespace llmc {
namespace {

static_assert(kScheduledStrips == kConsumerWarps);
constexpr int kTokenBytes = kColumnTile * sizeof(Real);  // in a stage
constexpr int kResidualLead = 12;  // column tiles before the epilogue, when the residual is prefetched into L2

// Shared memory, in bytes from a 1024-byte boundary. The inputs' stages come first.
template <class Tile, int Tokens>
struct Layout {
  // Only the larger tiles need a whole producer warpgroup, to take its registers.
  static constexpr bool kMovesRegisters = Tokens > 64;
  static constexpr int kThreads = kMovesRegisters ? kSpecializedThreads : 32 * (kConsumerWarps + 1);
  static constexpr int kInputBytes = Tokens * kTokenBytes;
  static constexpr int kSlotBytes = 2 * Tile::kSlotBytes;  // a warp's weights in a stage
  static constexpr int kTransposedBytes = kConsumerWarps * kEpilogueBytes;
  static constexpr int kListBytes = kMaxWorks * sizeof(ListedWork);
  // The alignment takes some, and the mbarriers less than as much again.
  static constexpr int kRoom = kMaxSharedPerBlock - 2 * kSwizzleAlignment - kTransposedBytes - kListBytes;
  static constexpr int kMaxStages = Tokens > 64 ? 8 : 5;  // for few tokens, more are slower
  static constexpr int kStages = std::min(kMaxStages, kRoom / (kInputBytes + kConsumerWarps * kSlotBytes));
  static constexpr int kWeightsAt = kStages * kInputBytes;
  static constexpr int kTransposedAt = kWeightsAt + kConsumerWarps * kStages * kSlotBytes;
  static constexpr int kListAt = kTransposedAt + kTransposedBytes;
  static constexpr int kBarriersAt = kListAt + kListBytes;
  static constexpr int kBytes = kSwizzleAlignment + kBarriersAt + Pipeline<kStages>::kBytes;
};

// A warp's requests for weights, which run ahead of its WGMMAs and on into the block's next Work.
template <class Tile>
struct WeightStream {
  typename Tile::AsyncLoader loader;
  int index, tiles_left;

  __device__ __forceinline__ WeightStream(const Matrix& matrix, const Work& work, int index, int warp)
      : loader(matrix, 2 * min(work.first_strip + warp, matrix.rows / kStripRows - 1), work.begin),
        index(index),
        tiles_left(work.end - work.begin) {}

  __device__ __forceinline__ void request(const Matrix& matrix, const ListedWork* list, int warp, unsigned slot) {
    if (tiles_left) {
      loader.request(0, slot), loader.request(1, slot + Tile::kSlotBytes);
      loader.move(0, 1);
      if (!--tiles_left) *this = WeightStream(matrix, list[index + 1].of(0), index + 1, warp);
    }
    cp_async_commit();
  }
};

using Flag = cuda::atomic_ref<int, cuda::thread_scope_device>;
// With stream-K, a warp hands its sums to the same warp of a later block, through `partial` and one of these flags. The
// taker clears the flag, so all are zero between kernels.
__device__ int sums_ready[kMaxSplitSums / (kMinTileTokens * kScheduledRows)][kConsumerWarps];

template <int Groups>
__device__ __forceinline__ float4* sums_of(float* partial, int block, int warp) {
  return reinterpret_cast<float4*>(partial) + (block * kConsumerWarps + warp) * (2 * Groups * 32) + threadIdx.x % 32;
}

template <int Groups>
__device__ __forceinline__ void give_sums(const float (&acc)[2][Groups][4], float* partial, int warp) {
  float4* const to = sums_of<Groups>(partial, blockIdx.x, warp);
#pragma unroll
  for (int i = 0; i < 2 * Groups; ++i) {
    const float* sums = acc[i / Groups][i % Groups];
    __stcg(to + 32 * i, {sums[0], sums[1], sums[2], sums[3]});
  }
  __syncwarp();
  if (threadIdx.x % 32 == 0) Flag(sums_ready[blockIdx.x][warp]).store(1, cuda::memory_order_release);
}

template <int Groups>
__device__ __forceinline__ void take_sums(float (&acc)[2][Groups][4], float* partial, int block, int warp) {
  const Flag ready(sums_ready[block][warp]);
  while (!__all_sync(~0u, ready.load(cuda::memory_order_acquire)));  // a wait by one lane would slow the main loop
  ready.store(0, cuda::memory_order_relaxed);
  const float4* const from = sums_of<Groups>(partial, block, warp);
#pragma unroll
  for (int i = 0; i < 2 * Groups; ++i) {
    const float4 term = __ldcg(from + 32 * i);
    float* sums = acc[i / Groups][i % Groups];
    sums[0] += term.x, sums[1] += term.y, sums[2] += term.z, sums[3] += term.w;
  }
}

// The consumers are the first warps. `x` is in Order::kWgmma. `partial` is for the sums of split-K or stream-K.
template <class Tile, int Tokens>
__global__ void __launch_bounds__(Layout<Tile, Tokens>::kThreads, 1)
    gemm_tma_kernel(const __grid_constant__ Linear op, const Real* x, TileScheduler works, float* partial) {
  using Shared = Layout<Tile, Tokens>;
  constexpr int kStages = Shared::kStages, kInputBytes = Shared::kInputBytes;
  extern __shared__ uint4 unaligned[];
  const unsigned shared = swizzle_aligned(unaligned);
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0), lane = threadIdx.x % 32;  // tells the compiler it is uniform
  Pipeline<kStages> inputs{shared + Shared::kBarriersAt};
  pdl_launch_dependents();
  ListedWork* const list = &in_shared<ListedWork>(shared + Shared::kListAt);
  if (threadIdx.x < kMaxWorks) list[threadIdx.x] = works[threadIdx.x];
  if (threadIdx.x == kMaxWorks) inputs.init();
  __syncthreads();

  if (warp >= kConsumerWarps) {
    if constexpr (Shared::kMovesRegisters) become_producer();
    if (warp > kConsumerWarps || !elect_one()) return;
    pdl_wait();
    for (int index = 0; list[index].end; ++index) {
      const Work work = list[index].of(Tokens);
      const int bytes = min(Tokens, op.tokens - work.first_token) * kTokenBytes;  // further tokens' sums are unused
#pragma unroll 1
      for (int tile = work.begin; tile < work.end; ++tile, inputs.advance()) {
        inputs.producer_acquire();
        mbarrier_expect_tx(inputs.full(), bytes);
        tma_load(shared + inputs.stage * kInputBytes, x + (int64_t(tile) * op.tokens + work.first_token) * kColumnTile,
                 bytes, inputs.full());
      }
    }
    return;
  }
  if constexpr (Shared::kMovesRegisters) become_consumer();
  const unsigned slots = shared + Shared::kWeightsAt + warp * kStages * Shared::kSlotBytes + 16 * lane;
  const unsigned buffers = shared + Shared::kTransposedAt;
  WeightStream<Tile> weights(op.weight, list[0].of(Tokens), 0, warp);
#pragma unroll 1
  for (int i = 0; i < kStages - 1; ++i) weights.request(op.weight, list, warp, slots + i * Shared::kSlotBytes);
  pdl_wait();

  Pipeline<kStages> previous{inputs.barriers, kStages - 1};
  const bool split = works.splits > 1, plain_residual = op.residual && !op.gated && !op.added && !split;
  for (int index = 0;; ++index) {
    const Work work = bits_as<ListedWork>(__shfl_sync(~0u, bits_as<uint64_t>(list[index]), 0)).of(Tokens);
    if (work.begin == work.end) break;
    const int strip = work.first_strip + warp;  // a warp without one repeats the last, since WGMMA needs all four
    const bool prefetches = plain_residual && work.end == works.column_tiles && strip * kStripRows < op.outputs;
    const int prefetch_tile = prefetches ? max(work.begin, work.end - kResidualLead) : -1;
    float acc[2][Tokens / 8][4] = {};
    Pair a[2][4][4];
#pragma unroll 1
    for (int tile = work.begin; tile < work.end; ++tile) {
      cp_async_wait<kStages - 2>();
      __syncwarp();
      const unsigned slot = slots + inputs.stage * Shared::kSlotBytes, stage = shared + inputs.stage * kInputBytes;
      const Tile tiles[2] = {Tile::take(op.weight, 0, 0, slot), Tile::take(op.weight, 0, 0, slot + Tile::kSlotBytes)};
      inputs.consumer_wait();
      issue_tile(acc[0], a[0], tiles[0], stage);
      weights.request(op.weight, list, warp, slots + previous.stage * Shared::kSlotBytes);
      if (tile == prefetch_tile) {
#pragma unroll 1
        for (int token = work.first_token + lane; token < min(work.first_token + Tokens, op.tokens); token += 32) {
          prefetch(op.residual + int64_t(token) * op.outputs + strip * kStripRows);
        }
      }
      wgmma_wait<1>();  // for the previous tile's second band
      if (tile > work.begin) previous.consumer_release();
      issue_tile(acc[1], a[1], tiles[1], stage);
      previous.stage = inputs.stage, inputs.advance();
      wgmma_wait<1>();
    }
    wgmma_wait<0>();
    fence_operands(acc);
    previous.consumer_release();

    if (!split && work.end < works.column_tiles) {
      give_sums(acc, partial, warp);
      continue;
    }
#pragma unroll 1
    for (int block = blockIdx.x - 1, missing = split ? 0 : work.begin; missing > 0; --block) {
      take_sums(acc, partial, block, warp);
      missing -= works.run_start(block + 1) - works.run_start(block);
    }
    if (!split && writes_from_registers(op)) {
      write_from_registers(op, acc, work.first_strip, work.first_token, warp, buffers);
    } else if (strip * kStripRows < op.weight.rows) {
      const int64_t own_sums = int64_t(blockIdx.x / works.tiles) * op.tokens * op.weight.rows;
      write_transposed(op, acc, strip, work.first_token, buffers + warp * kEpilogueBytes, plain_residual,
                       split ? partial + own_sums : nullptr);
    }
  }
}

template <class Tile, int Tokens = kMinTileTokens>
void run(const Linear& op, const Real* x, const TileScheduler& works, Scratch scratch) {
  if constexpr (Tokens < kMaxTileTokens) {
    if (works.tile_tokens > Tokens) return run<Tile, Tokens + kMinTileTokens>(op, x, works, scratch);
  }
  using Shared = Layout<Tile, Tokens>;
  const int64_t split_sums = works.splits > 1 ? int64_t(works.splits) * op.tokens * op.weight.rows : 0;
  float* const partial =
      scratch.take<float>(works.streamed_tiles ? works.blocks * Tokens * kScheduledRows : split_sums);
  launch<gemm_tma_kernel<Tile, Tokens>, Shared::kBytes>(works.blocks, Shared::kThreads, Shared::kBytes, op, x, works,
                                                        partial);
  if (split_sums) split_k_reduce(op, partial, works.splits);
}

}  // namespace

bool gemm_tma_supports(const Linear& op) {
  return op.weight.bits && TileScheduler(op, kMaxTileTokens, Sharing::kWholeTiles).can_be_listed();
}

void gemm_tma(const Linear& op, const Real* x, Scratch scratch) {
  const TileScheduler works = TileScheduler::fastest(op);
  with_tile(op.weight, [&](auto kind) {
    using Tile = typename decltype(kind)::Type;
    if constexpr (!std::is_same_v<Tile, DenseTile>) run<Tile>(op, x, works, scratch);
  });
}

}  // namespace llmc

#endif
