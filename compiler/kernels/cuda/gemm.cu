// The GEMM for tens to hundreds of tokens, on every GPU. A block computes 128 rows for up to 128 tokens: each of its
// four warps has a strip of 32 rows, and they share the inputs. Weights and inputs come through a multistage cp.async
// pipeline. Matrices too small to fill the GPU use split-K.
#include <algorithm>
#include <type_traits>

#include "gemm.cuh"

namespace llmc {
namespace {

constexpr int kWarps = 4;
// A token's stride in a stage. Bank conflicts are avoided by padding, or by WGMMA's swizzle.
constexpr int kStagedRow = kColumnTile + (kWgmma ? 0 : 16 / sizeof(Real));
constexpr int kStageAlignment = kWgmma ? kSwizzleAlignment : 16;
// For the stages of all blocks on an SM. Without cp.async, more than the least two gain nothing.
constexpr int kPipelineBytes = LLMC_SM >= 80 ? std::min(204 << 10, kSharedPerSm - (4 << 10)) : 0;

// A stage holds one column tile: the block's inputs, and then each warp's two tiles of weights.
template <class Tile, int Groups>
struct Layout {
  static constexpr int kInputBytes = 8 * Groups * kStagedRow * sizeof(Real);
  static constexpr int kStageBytes = round_up(kInputBytes + 2 * kWarps * Tile::kSlotBytes, kStageAlignment);
  static constexpr int kBlocksPerSm = Groups > 8 ? 2 : 3;  // as the registers allow
  static constexpr int kStages = std::clamp(kPipelineBytes / kBlocksPerSm / kStageBytes, 2, 8);
};

template <class Tile, int Groups>
__global__ void __launch_bounds__(32 * kWarps, sizeof(Real) == 2 ? Layout<Tile, Groups>::kBlocksPerSm : 1)
    gemm_kernel(Linear op, const Real* x, int tiles_per_split, float* partial) {
  using Shared = Layout<Tile, Groups>;
  constexpr int kTokens = 8 * Groups, kStages = Shared::kStages;
  constexpr int kPiece = 16 / sizeof(Real), kPieces = kColumnTile / kPiece, kPassTokens = 32 * kWarps / kPieces;
  extern __shared__ uint4 shared[];
  char* const stages = reinterpret_cast<char*>(shared) + -shared_address(shared) % kStageAlignment;
  const int lane = threadIdx.x % 32, columns = op.weight.columns;
  const int strips = op.weight.rows / kStripRows, strip = blockIdx.y * kWarps + threadIdx.x / 32;
  const int first_token = blockIdx.x * kTokens;
  const int begin = blockIdx.z * tiles_per_split, end = min(begin + tiles_per_split, columns / kColumnTile);
  pdl_launch_dependents();

  const int band = 2 * min(strip, strips - 1);  // a warp without a strip still helps to copy
  typename Tile::AsyncLoader loader(op.weight, band, begin);
  const unsigned own_slots =
      shared_address(stages + Shared::kInputBytes + threadIdx.x / 32 * 2 * Tile::kSlotBytes + 16 * lane);
  const auto request_weights = [&](int stage_at) {
    loader.request(0, own_slots + stage_at);
    loader.request(1, own_slots + stage_at + Tile::kSlotBytes);
    loader.move(0, 1);
  };
  const int own_token = threadIdx.x / kPieces, own_column = threadIdx.x % kPieces * kPiece;
  const int tokens_left = op.tokens - first_token - own_token;
  const int token_stride = kWgmma ? kColumnTile : columns, tile_stride = kWgmma ? op.tokens * kColumnTile : kColumnTile;
  const Real* next_input =
      x + int64_t(first_token + own_token) * token_stride + int64_t(begin) * tile_stride + own_column;
  const int own_place = own_token * kStagedRow + own_column;
  const unsigned first_stage = shared_address(stages), own_piece = first_stage + own_place * sizeof(Real);
  const auto request_inputs = [&](int stage_at) {  // rows beyond the last token are left as they are
#pragma unroll
    for (int token = 0; token < kTokens; token += kPassTokens) {
      if (token < tokens_left)
        cp_async(own_piece + stage_at + token * kStagedRow * sizeof(Real), next_input + token * token_stride);
    }
    next_input += tile_stride;
  };
  for (int i = 0; i < kStages - 1 && begin + i < end; ++i) request_weights(i * Shared::kStageBytes);
  pdl_wait();
  for (int i = 0; i < kStages - 1; ++i) {
    if (begin + i < end) request_inputs(i * Shared::kStageBytes);
    cp_async_commit();
  }

  float acc[2][Groups][4] = {};
  int current = 0, previous = (kStages - 1) * Shared::kStageBytes;
#pragma unroll 1
  for (int tile = begin; tile < end; ++tile) {
    cp_async_wait<kStages - 2>();
    if constexpr (kWgmma) fence_proxy_async();
    __syncthreads();  // this stage is there, and every warp is done with the previous one
    const Tile weights[2] = {Tile::take(op.weight, band, tile, own_slots + current),
                             Tile::take(op.weight, band + 1, tile, own_slots + current + Tile::kSlotBytes)};
    if (tile + kStages - 1 < end) request_weights(previous), request_inputs(previous);
    cp_async_commit();
    if constexpr (kWgmma) {
      Pair a[2][4][4];
      issue_tile(acc[0], a[0], weights[0], first_stage + current);
      issue_tile(acc[1], a[1], weights[1], first_stage + current);  // dequantizes while the first band's WGMMAs run
      wgmma_wait<0>();
      fence_operands(acc);
    } else {
      const Real* inputs = reinterpret_cast<const Real*>(stages + current) + lane / 4 * kStagedRow + lane % 4 * 16;
      multiply(acc, weights,
               [&](int group, int half) { return load<Eight>(inputs + group * 8 * kStagedRow + half * 8); });
    }
    previous = current;
    current = current == (kStages - 1) * Shared::kStageBytes ? 0 : current + Shared::kStageBytes;
  }

  __syncthreads();  // the epilogue reuses the stages
  if (strip >= strips) return;
  TransposedToken* const transposed = reinterpret_cast<TransposedToken*>(stages) + threadIdx.x / 32 * kTokens;
  transpose<Groups>(acc, 0, transposed);
  __syncwarp();
  write_strip<2>(op, strip, first_token, kTokens, transposed,
                 partial ? partial + int64_t(blockIdx.z) * op.tokens * op.weight.rows : nullptr);
}

template <class Tile, int Groups>
void run(const Linear& op, const Real* x, Scratch scratch) {
  using Shared = Layout<Tile, Groups>;
  const int tiles = op.weight.columns / kColumnTile;
  dim3 grid(ceil_div(op.tokens, 8 * Groups), ceil_div(op.weight.rows, kWarps * kStripRows));
  const int blocks = std::min(Shared::kBlocksPerSm * sm_count, kMaxSplitSums / (kWarps * kStripRows * 8 * Groups));
  const int tiles_per_split =
      std::max<int>(kMinSplitTiles, ceil_div(tiles, std::max<int>(1, blocks / (grid.x * grid.y))));
  grid.z = ceil_div(tiles, tiles_per_split);
  float* partial = grid.z > 1 ? scratch.take<float>(int64_t(grid.z) * op.tokens * op.weight.rows) : nullptr;
  constexpr int kShared =
      std::max(Shared::kStages * Shared::kStageBytes, kWarps * 8 * Groups * int(sizeof(TransposedToken))) +
      kStageAlignment;
  launch<gemm_kernel<Tile, Groups>, kShared>(grid, 32 * kWarps, kShared, op, x, tiles_per_split, partial);
  if (partial) split_k_reduce(op, partial, grid.z);
}

}  // namespace

void gemm(const Linear& op, const Real* x, Scratch scratch) {
  with_tile(op.weight, [&](auto kind) {
    using Tile = typename decltype(kind)::Type;
    if constexpr (kWgmma && std::is_same_v<Tile, DenseTile>) {  // gemm_tma() takes quantized matrices of this size
      if (op.tokens > 64) return run<Tile, 16>(op, x, scratch);
    }
    return op.tokens <= 32 ? run<Tile, 4>(op, x, scratch) : run<Tile, 8>(op, x, scratch);
  });
}

}  // namespace llmc
