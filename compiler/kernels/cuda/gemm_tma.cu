// Hopper's GEMM for many tokens and a quantized matrix: persistent, warp-specialized, and dequantizing in registers.
//
// A block computes 256 rows for 32, 64 or 128 tokens at a time. The producer brings the inputs by TMA, one copy for
// each stage. Each of the eight consumer warps has a strip of weights that no other needs, so it has a cp.async
// pipeline of its own, and dequantizes one band while the other band's WGMMAs run. With 4-bit weights, 256 rows for 128
// tokens read a third less from L2 than 128 rows for 256 tokens would.
#include "gemm.cuh"

#if LLMC_WGMMA
#include <type_traits>

#include "pipeline.cuh"

namespace llmc {
namespace {

constexpr int kRows = kConsumerWarps * kStripRows;
constexpr int kTokenBytes = kColumnTile * sizeof(Real);  // in a stage
constexpr int kEpilogueTokens = 32;                      // transposed at a time
constexpr int kResidualLead = 12;  // column tiles before the epilogue, when the residual is prefetched into L2

// Shared memory, in bytes from a 1024-byte boundary. The inputs' stages come first.
template <class Tile, int Tokens>
struct Layout {
  // Only the largest tile needs a whole producer warpgroup, to take its registers.
  static constexpr bool kMovesRegisters = Tokens > 64;
  static constexpr int kThreads = kMovesRegisters ? kSpecializedThreads : 32 * (kConsumerWarps + 1);
  static constexpr int kInputBytes = Tokens * kTokenBytes;
  static constexpr int kSlotBytes = 2 * Tile::kSlotBytes;  // a warp's weights in a stage
  static constexpr int kTransposedBytes = kConsumerWarps * kEpilogueTokens * sizeof(TransposedToken);
  static constexpr int kRoom = kMaxSharedPerBlock - 2 * kSwizzleAlignment - kTransposedBytes;  // alignment, mbarriers
  static constexpr int kMaxStages = Tokens > 64 ? 8 : 5;  // for few tokens, more are slower
  static constexpr int kStages = std::min(kMaxStages, kRoom / (kInputBytes + kConsumerWarps * kSlotBytes));
  static constexpr int kWeightsAt = kStages * kInputBytes;
  static constexpr int kTransposedAt = kWeightsAt + kConsumerWarps * kStages * kSlotBytes;
  static constexpr int kBarriersAt = kTransposedAt + kTransposedBytes;
  static constexpr int kBytes = kSwizzleAlignment + kBarriersAt + Pipeline<kStages>::kBytes;
};

// What a block computes between two epilogues.
struct Work {
  int first_token, first_strip, split;
  int begin, end;  // column tiles
};

// A static persistent scheduler: block b takes the Work with index b, b + gridDim.x, and so on. Tokens vary fastest, so
// a weight comes from DRAM once. Split-K is used if the tiles alone would leave SMs idle.
struct TileScheduler {
  int tile_tokens, token_tiles, row_tiles, column_tiles, tiles_per_split, splits;

  TileScheduler(const Linear& op, int tile_tokens)
      : tile_tokens(tile_tokens),
        token_tiles(ceil_div(op.tokens, tile_tokens)),
        row_tiles(ceil_div(op.weight.rows, kRows)),
        column_tiles(op.weight.columns / kColumnTile) {
    const int max_splits = std::min(sm_count, kMaxSplitSums / (tile_tokens * kRows)) / (token_tiles * row_tiles);
    tiles_per_split = std::max<int>(kMinSplitTiles, ceil_div(column_tiles, std::max(1, max_splits)));
    splits = ceil_div(column_tiles, tiles_per_split);
  }

  __host__ __device__ int count() const { return token_tiles * row_tiles * splits; }
  __device__ __forceinline__ Work operator[](unsigned index) const {
    const unsigned rest = index / token_tiles, split = rest / row_tiles;
    const int begin = split * tiles_per_split;
    return {int(index - rest * token_tiles) * tile_tokens, int(rest - split * row_tiles) * kConsumerWarps, int(split),
            begin, min(begin + tiles_per_split, column_tiles)};
  }
};

// A warp's requests for weights, which run ahead of its WGMMAs and on into the block's next Work.
template <class Tile>
struct WeightStream {
  typename Tile::AsyncLoader loader;
  int index, tiles_left;

  __device__ __forceinline__ WeightStream(const Matrix& matrix, const TileScheduler& works, int index, int warp)
      : loader(matrix, 2 * min(works[index].first_strip + warp, matrix.rows / kStripRows - 1), works[index].begin),
        index(index),
        tiles_left(index < works.count() ? works[index].end - works[index].begin : 0) {}

  __device__ __forceinline__ void request(const Matrix& matrix, const TileScheduler& works, int warp, unsigned slot) {
    if (tiles_left) {
      loader.request(0, slot), loader.request(1, slot + Tile::kSlotBytes);
      loader.move(0, 1);
      if (!--tiles_left) *this = WeightStream(matrix, works, index + gridDim.x, warp);
    }
    cp_async_commit();
  }
};

// As write_strip(), for the common case of a residual with no gate. It issues all its loads before any store.
__device__ __forceinline__ void add_to_residual(const Linear& op, int strip, int first_token,
                                                const TransposedToken* transposed) {
  const int lane = threadIdx.x % 32, row = lane % 8 * 4, output = strip * kStripRows + row;
  if (output >= op.outputs) return;
  const float4 bias = op.bias ? load<float4>(op.bias + output) : float4{};
  float4 residuals[kEpilogueTokens / 4];
#pragma unroll
  for (int i = 0; i < kEpilogueTokens / 4; ++i) {
    residuals[i] =
        load<float4>(op.residual + int64_t(min(first_token + 4 * i + lane / 8, op.tokens - 1)) * op.outputs + output);
  }
#pragma unroll
  for (int i = 0; i < kEpilogueTokens / 4; ++i) {
    const int token = first_token + 4 * i + lane / 8;
    const float4 sum = load<float4>(&transposed[4 * i + lane / 8][row]), old = residuals[i];
    const float4 out{sum.x + bias.x + old.x, sum.y + bias.y + old.y, sum.z + bias.z + old.z, sum.w + bias.w + old.w};
    if (token < op.tokens) store(static_cast<float*>(op.out) + int64_t(token) * op.outputs + output, out);
  }
}

// The consumers are the first warps. `x` is in Order::kWgmma. `partial` is null without split-K.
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
  if (threadIdx.x == 0) inputs.init();
  __syncthreads();

  if (warp >= kConsumerWarps) {
    if constexpr (Shared::kMovesRegisters) become_producer();
    if (warp > kConsumerWarps || !elect_one()) return;
    pdl_wait();
    for (int index = blockIdx.x; index < works.count(); index += gridDim.x) {
      const Work work = works[index];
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
  TransposedToken* const transposed =
      &in_shared<TransposedToken>(shared + Shared::kTransposedAt) + warp * kEpilogueTokens;
  WeightStream<Tile> weights(op.weight, works, blockIdx.x, warp);
#pragma unroll 1
  for (int i = 0; i < kStages - 1; ++i) weights.request(op.weight, works, warp, slots + i * Shared::kSlotBytes);
  pdl_wait();

  Pipeline<kStages> previous{inputs.barriers, kStages - 1};
  const bool plain_residual = op.residual && !op.gated && !op.added && !partial;
  for (int index = blockIdx.x; index < works.count(); index += gridDim.x) {
    const Work work = works[index];
    const int strip = work.first_strip + warp;  // a warp without one repeats the last, since WGMMA needs all four
    const int prefetch_tile =
        plain_residual && strip * kStripRows < op.outputs ? max(work.begin, work.end - kResidualLead) : -1;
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
      weights.request(op.weight, works, warp, slots + previous.stage * Shared::kSlotBytes);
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

    if (strip * kStripRows >= op.weight.rows) continue;
#pragma unroll 1
    for (int first = 0; first < min(Tokens, op.tokens - work.first_token); first += kEpilogueTokens) {
#pragma unroll
      for (int i = 0; i < Tokens; i += kEpilogueTokens) {  // registers cannot be indexed at run time
        if (i == first) transpose<kEpilogueTokens / 8>(acc, i / 8, transposed);
      }
      __syncwarp();
      if (plain_residual) {
        add_to_residual(op, strip, work.first_token + first, transposed);
      } else {
        write_strip<1>(op, strip, work.first_token + first, kEpilogueTokens, transposed,
                       partial ? partial + int64_t(work.split) * op.tokens * op.weight.rows : nullptr);
      }
      __syncwarp();
    }
  }
}

template <class Tile, int Tokens>
void run(const Linear& op, const Real* x, Scratch scratch) {
  using Shared = Layout<Tile, Tokens>;
  const TileScheduler works(op, Tokens);
  float* partial = works.splits > 1 ? scratch.take<float>(int64_t(works.splits) * op.tokens * op.weight.rows) : nullptr;
  launch<gemm_tma_kernel<Tile, Tokens>, Shared::kBytes>(std::min(works.count(), sm_count), Shared::kThreads,
                                                        Shared::kBytes, op, x, works, partial);
  if (partial) split_k_reduce(op, partial, works.splits);
}

// If the largest tiles would leave half of the SMs idle, halving them is faster than split-K, unless K is long.
bool prefers_64_tokens(const Linear& op) {
  const TileScheduler works(op, 128);
  return works.token_tiles * works.row_tiles <= sm_count / 2 && works.tiles_per_split <= 32;
}

}  // namespace

int gemm_tma_tiles(const Linear& op) { return ceil_div(op.tokens, 128) * ceil_div(op.weight.rows, kRows); }

void gemm_tma(const Linear& op, const Real* x, Scratch scratch) {
  with_tile(op.weight, [&](auto kind) {
    using Tile = typename decltype(kind)::Type;
    if constexpr (!std::is_same_v<Tile, DenseTile>) {
      if (op.tokens <= 32) return run<Tile, 32>(op, x, scratch);
      return op.tokens <= 64 || prefers_64_tokens(op) ? run<Tile, 64>(op, x, scratch) : run<Tile, 128>(op, x, scratch);
    }
  });
}

}  // namespace llmc

#endif
