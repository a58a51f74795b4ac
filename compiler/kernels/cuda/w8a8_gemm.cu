// The INT8 GEMM: persistent and warp-specialized. A block computes 128 tokens for up to 256 rows at a time, and each
// consumer warpgroup has 64 of the tokens. TMA brings both operands. The two blocks of a cluster have one of those in
// common, so each fetches half of it for both.
#include "w8a8.cuh"

#if LLMC_WGMMA
#include "pipeline.cuh"
#include "w8a8_epilogue.cuh"
#include "w8a8_wgmma.cuh"

namespace llmc {
namespace {

constexpr int kResidualLead = 8;  // column tiles before the epilogue, when the residual is prefetched into L2

// Shared memory, in bytes from a 1024-byte boundary. A stage has the inputs, and then the weights.
template <int Rows>
struct Layout {
  // Only the larger tiles need a whole producer warpgroup, to take its registers.
  static constexpr bool kMovesRegisters = Rows > 128;
  static constexpr int kThreads = kMovesRegisters ? kSpecializedThreads : 32 * (kConsumerWarps + 1);
  static constexpr int kInputBytes = kTileTokens * kInt8TileBytes, kStageBytes = kInputBytes + Rows * kInt8TileBytes;
  static constexpr int kWarpBytes = kWarpBufferBytes + Rows * sizeof(float);  // with its own copy of the rows' scales
  // The alignment takes some, and the mbarriers less than as much again.
  static constexpr int kRoom = kMaxSharedPerBlock - 2 * kSwizzleAlignment - kConsumerWarps * kWarpBytes;
  static constexpr int kStages = std::min(8, kRoom / kStageBytes);
  static constexpr int kWarpsAt = kStages * kStageBytes, kBarriersAt = kWarpsAt + kConsumerWarps * kWarpBytes;
  using Stages = Pipeline<kStages, kClusterBlocks>;
  static constexpr int kBytes = kSwizzleAlignment + kBarriersAt + Stages::kBytes;
};

// Copies `count` rows of a column tile into a stage. If both blocks want them, each copies half to both.
__device__ __forceinline__ void load_rows(unsigned to, const char* from, int count, bool common, int rank,
                                          unsigned barrier) {
  const int bytes = count * kInt8TileBytes, half = bytes / kClusterBlocks;
  if (common) {
    tma_multicast<kClusterBlocks>(to + rank * half, from + rank * half, half, barrier);
  } else if (count) {
    tma_load(to, from, bytes, barrier);
  }
}

// By one thread.
template <int Rows>
__device__ __forceinline__ void produce(const Int8Rows& x, const Int8Rows& weights, const Int8Scheduler& works,
                                        unsigned shared) {
  using Shared = Layout<Rows>;
  typename Shared::Stages stages{shared + Shared::kBarriersAt};
  const int rank = blockIdx.x % kClusterBlocks;
  const auto load_weights = [&](const Int8Work& work, int tile, const auto& at) {
    mbarrier_expect_tx(at.full(), (work.tokens + work.rows) * kInt8TileBytes);
    load_rows(shared + at.stage * Shared::kStageBytes + Shared::kInputBytes, weights.at(tile, work.first_row),
              work.rows, works.same_weights, rank, at.full());
  };
  // The first weights come while the inputs are still being rounded.
  const Int8Work first = works.of(blockIdx.x / kClusterBlocks, rank);
  int early = min(Shared::kStages, first.end - first.begin);
#pragma unroll 1
  for (int i = 0; i < early; ++i) load_weights(first, first.begin + i, typename Shared::Stages{stages.barriers, i});
  pdl_wait();

  for (int index = blockIdx.x / kClusterBlocks; index < works.works(); index += gridDim.x / kClusterBlocks) {
    const Int8Work work = works.of(index, rank);
#pragma unroll 1
    for (int tile = work.begin; tile < work.end; ++tile, stages.advance()) {
      if (early) {
        --early;
      } else {
        stages.producer_acquire();
        load_weights(work, tile, stages);
      }
      load_rows(shared + stages.stage * Shared::kStageBytes, x.at(tile, work.first_token), work.tokens,
                !works.same_weights, rank, stages.full());
    }
  }
  // The block must live until the other's consumers have arrived at its mbarriers for the last time.
#pragma unroll 1
  for (int i = 0; i < Shared::kStages; ++i, stages.advance()) stages.producer_acquire();
}

template <int Rows>
__device__ __forceinline__ void consume(const Linear& op, const Int8Rows& x, const Int8Rows& weights,
                                        const Int8Scheduler& works, float* partial, unsigned shared, int warp) {
  using Shared = Layout<Rows>;
  typename Shared::Stages stages{shared + Shared::kBarriersAt}, previous = stages;
  const int lane = threadIdx.x % 32, warpgroup_token = warp / 4 * 4 * kWarpTokens;
  const unsigned buffer = shared + Shared::kWarpsAt + warp * Shared::kWarpBytes, row_scales = buffer + kWarpBufferBytes;
  pdl_wait();
  for (int index = blockIdx.x / kClusterBlocks; index < works.works(); index += gridDim.x / kClusterBlocks) {
    const Int8Work work = works.of(index, blockIdx.x % kClusterBlocks);
    if (!work.rows || warpgroup_token >= work.tokens) {
#pragma unroll 1
      for (int tile = work.begin; tile < work.end; ++tile, stages.advance()) {
        stages.consumer_wait(), stages.consumer_release();
      }
      continue;
    }
    WarpTile<Rows / kStripRows> own;
    own.first_token = work.first_token + warp * kWarpTokens, own.first_row = work.first_row, own.buffer = buffer;
    const auto own_token = [&](int i) { return min(own.first_token + i, op.tokens - 1); };
    for (int row = 4 * lane; row < work.rows; row += 4 * 32) {
      cp_async(row_scales + row * sizeof(float), weights.scales() + work.first_row + row);
    }
    cp_async_commit();
    for (int i = 0; i < 2; ++i) own.token_scales[i] = x.scales()[own_token(lane / 4 + 8 * i)];
    const int prefetch_tile = op.residual && !partial ? max(work.begin, work.end - kResidualLead) : -1;

#pragma unroll 1
    for (int tile = work.begin; tile < work.end; ++tile) {
      const Descriptor stage = Descriptor::of<128>(shared + stages.stage * Shared::kStageBytes, 8 * kInt8TileBytes);
      const Descriptor a = stage + warpgroup_token * kInt8TileBytes, b = stage + Shared::kInputBytes;
      stages.consumer_wait();
      wgmma_fence();
#pragma unroll
      for (int k = 0; k < kInt8TileBytes; k += 32) wgmma_int8<Rows>(own.acc, a + k, b + k, k || tile > work.begin);
      wgmma_commit();
      if (tile == prefetch_tile && lane < kWarpTokens && work.first_row < op.outputs) {
        tma_prefetch(op.residual + int64_t(own_token(lane)) * op.outputs + work.first_row,
                     min(Rows, op.outputs - work.first_row) * sizeof(float));
      }
      wgmma_wait<1>();
      if (tile > work.begin) previous.consumer_release();
      previous.stage = stages.stage, stages.advance();
    }
    wgmma_wait<0>();
    fence_operands(own.acc);
    previous.consumer_release();

    cp_async_wait<0>();
    __syncwarp();
    write_tile(op, own, partial ? partial + int64_t(work.split) * op.tokens * op.weight.rows : nullptr);
  }
}

// The consumers are the first warps. `partial` is for the sums of split-K, and otherwise null.
template <int Rows>
__global__ void __launch_bounds__(Layout<Rows>::kThreads, 1)
    w8a8_kernel(const __grid_constant__ Linear op, Int8Rows x, Int8Rows weights, Int8Scheduler works, float* partial) {
  using Shared = Layout<Rows>;
  extern __shared__ uint4 unaligned[];
  const unsigned shared = swizzle_aligned(unaligned);
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);  // tells the compiler it is uniform
  pdl_launch_dependents();
  if (threadIdx.x == 0) typename Shared::Stages{shared + Shared::kBarriersAt}.init();
  cluster_sync();
  if (warp >= kConsumerWarps) {
    if constexpr (Shared::kMovesRegisters) become_producer<40>();
    if (warp == kConsumerWarps && elect_one()) produce<Rows>(x, weights, works, shared);
  } else {
    if constexpr (Shared::kMovesRegisters) become_consumer<40>();
    consume<Rows>(op, x, weights, works, partial, shared, warp);
  }
}

template <int Rows = kStripRows>
void run(const Linear& op, const Int8Rows& x, const Int8Rows& weights, const Int8Scheduler& works, Scratch scratch) {
  if constexpr (Rows < kMaxTileRows) {
    if (works.tile_rows > Rows) return run<Rows + kStripRows>(op, x, weights, works, scratch);
  }
  using Shared = Layout<Rows>;
  float* const partial = works.splits > 1 ? scratch.take<float>(works.split_sums()) : nullptr;
  launch<w8a8_kernel<Rows>, Shared::kBytes, kClusterBlocks>(works.clusters() * kClusterBlocks, Shared::kThreads,
                                                            Shared::kBytes, op, x, weights, works, partial);
  if (partial) split_k_reduce(op, partial, works.splits);
}

}  // namespace

void linear_w8a8(const Linear& op, Scratch scratch) {
  const Int8Rows x = quantize_inputs(op, scratch), weights(op.int8_copy, op.weight.rows, op.weight.columns);
  run(op, x, weights, Int8Scheduler::fastest(op.tokens, weights), scratch);
}

}  // namespace llmc

#endif
