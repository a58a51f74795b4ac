// The GEMM for tens to hundreds of tokens, on every GPU. A block computes 128 rows for up to 128 tokens. Matrices too
// small to fill the GPU use split-K.
#include <algorithm>
#include <type_traits>

#include "gemm_mainloop.cuh"

namespace llmc {
namespace {

template <class Tile, int Groups>
using Layout = GemmLayout<Tile, Groups, (Groups > 8 ? 2 : 3)>;  // as many blocks as the registers allow

template <class Tile, int Groups>
__global__ void __launch_bounds__(kGemmThreads, sizeof(Real) == 2 ? Layout<Tile, Groups>::kBlocksPerSm : 1)
    gemm_kernel(Linear op, const Real* x, int tiles_per_split, float* partial) {
  constexpr int kTokens = 8 * Groups;
  extern __shared__ uint4 shared[];
  char* const stages = reinterpret_cast<char*>(shared) + -shared_address(shared) % kStageAlignment;
  const int columns = op.weight.columns;
  const int strips = op.weight.rows / kStripRows, strip = blockIdx.y * kGemmWarps + threadIdx.x / 32;
  const int first_token = blockIdx.x * kTokens;
  const int begin = blockIdx.z * tiles_per_split, end = min(begin + tiles_per_split, columns / kColumnTile);
  pdl_launch_dependents();

  const int own_token = first_token + threadIdx.x / kPieces, tokens_left = op.tokens - own_token;
  const int token_stride = kWgmma ? kColumnTile : columns, tile_stride = kWgmma ? op.tokens * kColumnTile : kColumnTile;
  const Real* next_input =
      x + int64_t(own_token) * token_stride + int64_t(begin) * tile_stride + threadIdx.x % kPieces * kPiece;
  const auto request_inputs = [&](unsigned to) {  // rows beyond the last token are left as they are
#pragma unroll
    for (int token = 0; token < kTokens; token += kPassTokens) {
      if (token < tokens_left) cp_async(to + token * kStagedRow * sizeof(Real), next_input + token * token_stride);
    }
    next_input += tile_stride;
  };
  float acc[2][Groups][4] = {};
  const int band = 2 * min(strip, strips - 1);  // a warp without a strip still helps to copy
  gemm_mainloop<Tile, Layout<Tile, Groups>>(acc, op.weight, band, begin, end, stages, request_inputs);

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
  dim3 grid(ceil_div(op.tokens, 8 * Groups), ceil_div(op.weight.rows, kGemmRows));
  const int blocks = std::min(Shared::kBlocksPerSm * sm_count, kMaxSplitSums / (kGemmRows * 8 * Groups));
  const int tiles_per_split =
      std::max<int>(kMinSplitTiles, ceil_div(tiles, std::max<int>(1, blocks / (grid.x * grid.y))));
  grid.z = ceil_div(tiles, tiles_per_split);
  float* partial = grid.z > 1 ? scratch.take<float>(int64_t(grid.z) * op.tokens * op.weight.rows) : nullptr;
  constexpr int kShared =
      std::max(Shared::kStages * Shared::kStageBytes, kGemmWarps * 8 * Groups * int(sizeof(TransposedToken))) +
      kStageAlignment;
  launch<gemm_kernel<Tile, Groups>, kShared>(grid, kGemmThreads, kShared, op, x, tiles_per_split, partial);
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
