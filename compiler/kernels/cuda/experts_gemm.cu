// The experts' grouped GEMM. A block computes 128 rows of one expert for a tile of the pairs that chose it. The grid
// has as many tiles as any routing could need, and the blocks that are left over end at once.
#include "experts.cuh"
#include "gemm_mainloop.cuh"

namespace llmc {
namespace {

template <class Tile, int Groups>
using Layout = GemmLayout<Tile, Groups,
                          (Groups > 8   ? 2
                           : Groups > 4 ? 3
                                        : 4)>;  // as many as the registers allow

// The sums in shared memory: [warps][tokens], with one token's worth of padding against bank conflicts.
template <int Groups>
using Sums = TransposedToken[kGemmWarps][8 * Groups + 1];

// Leaves the block's sums in `stages`. It multiplies by the fewest groups of 8 pairs, from Used on, that hold the tile.
template <class Tile, int Groups, int Used>
__device__ __forceinline__ void multiply_tile(const GroupedGemm& gemm, const PairTile& tile, int band, char* stages) {
  if constexpr (Used < Groups) {
    if (tile.count > 8 * Used)
      return multiply_tile<Tile, Groups, kWgmma ? Used + 4 : 2 * Used>(gemm, tile, band, stages);
  }
  constexpr int kPasses = 8 * Used / kPassTokens;
  const int columns = gemm.weight.columns, own_token = threadIdx.x / kPieces, own_piece = threadIdx.x % kPieces;
  unsigned sources[kPasses];  // in pieces, from the start of a column tile
#pragma unroll
  for (int pass = 0; pass < kPasses; ++pass) {
    const int token = pass * kPassTokens + own_token;
    const unsigned row = unsigned(__ldcg(tile.pairs + min(token, tile.count - 1))) / gemm.pairs_per_input;
    // WGMMA's swizzle goes by a row's index, which is another in shared memory.
    sources[pass] = kWgmma ? row * kPieces + (own_piece ^ (row ^ token) % 8) : row * (columns / kPiece) + own_piece;
  }
  const uint4* next_input = reinterpret_cast<const uint4*>(gemm.x);
  const int tile_stride = (kWgmma ? gemm.pairs / gemm.pairs_per_input : 1) * kPieces;
  const auto request_inputs = [&](unsigned to) {
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      if (pass * kPassTokens + own_token < tile.count)
        cp_async(to + pass * kPassTokens * kStagedRow * sizeof(Real), next_input + sources[pass]);
    }
    next_input += tile_stride;
  };
  float acc[2][Used][4] = {};
  gemm_mainloop<Tile, Layout<Tile, Groups>>(acc, gemm.weight, band, 0, columns / kColumnTile, stages, request_inputs);
  transpose<Used>(acc, 0, (*reinterpret_cast<Sums<Groups>*>(stages))[threadIdx.x / 32]);
}

// A thread has eight neighbouring outputs of a pair. `rows` is an expert's count of them.
template <int Groups>
__device__ __forceinline__ void write_tile(const GroupedGemm& gemm, const PairTile& tile, int rows, const int* pairs,
                                           const Sums<Groups>& sums) {
  const int shift = gemm.gated ? 3 : 4, part = threadIdx.x & ((1 << shift) - 1);  // 2^shift threads to a pair
  const int column = ((blockIdx.x << shift) + part) * 8;
  const int warp = part >> (shift - 2), row = (part - (warp << (shift - 2))) * 8;
  const int matrix_row = blockIdx.x * kGemmRows + warp * kStripRows + row;
  Floats bias[2] = {};
  if (gemm.bias && matrix_row < rows) {
#pragma unroll
    for (int i = 0; i < 2; ++i)
      bias[i] = load<Floats>(gemm.bias + tile.expert * rows + matrix_row + i * gemm.gated * kBandRows);
  }
#pragma unroll 2
  for (int first = 0; first < tile.count; first += kGemmThreads >> shift) {  // whole warps, for the shuffles
    const int token = first + (threadIdx.x >> shift), pair = pairs[token];
    Floats value = load<Floats>(&sums[warp][token][row]), other = load<Floats>(&sums[warp][token][row | kBandRows]);
#pragma unroll
    for (int i = 0; i < 8; ++i) value.at[i] += bias[0].at[i], other.at[i] += bias[1].at[i];
    activate_expert<8>(gemm, value.at, other.at);
#pragma unroll
    for (int i = 0; i < 8; ++i) value.at[i] = matrix_row < rows ? value.at[i] * gemm.scale : 0;
    Eight out = narrowed(value);
    int64_t at = int64_t(pair) * gemm.columns + column;
    if constexpr (kWgmma) {
      if (gemm.first) out = as_wgmma_piece(out), at = wgmma_piece_offset(gemm.pairs, pair, column);
    }
    if (token < tile.count && column < gemm.columns) store(gemm.out + at, out);
  }
}

// blockIdx is (128 rows, tile of pairs).
template <class Tile, int Groups>
__global__ void __launch_bounds__(kGemmThreads, sizeof(Real) == 2 ? Layout<Tile, Groups>::kBlocksPerSm : 1)
    grouped_gemm_kernel(const __grid_constant__ GroupedGemm gemm, int rows) {
  extern __shared__ uint4 shared[];
  __shared__ int pairs[8 * Groups];
  char* const stages = reinterpret_cast<char*>(shared) + -shared_address(shared) % kStageAlignment;
  gemm.first ? pdl_wait_then_launch() : pdl_launch_dependents();
  const PairTile tile(gemm.assignment, blockIdx.y, 8 * Groups, [&](int i) { return gemm.assignment.four_counts(i); });
  if (!tile.count) return;
  const int own_pair = __ldcg(tile.pairs + min(int(threadIdx.x), tile.count - 1));
  // A warp without a strip still helps to copy.
  const int first_row = min(int(blockIdx.x * kGemmRows + threadIdx.x / 32 * kStripRows), rows - kStripRows);
  multiply_tile<Tile, Groups, kWgmma ? 4 : 2>(gemm, tile, (tile.expert * rows + first_row) / kBandRows, stages);
  if (threadIdx.x < 8 * Groups) pairs[threadIdx.x] = own_pair;
  __syncthreads();
  write_tile<Groups>(gemm, tile, rows, pairs, *reinterpret_cast<const Sums<Groups>*>(stages));
}

template <class Tile, int Groups>
void run(const GroupedGemm& gemm) {
  using Shared = Layout<Tile, Groups>;
  constexpr int kShared = std::max<int>(Shared::kStages * Shared::kStageBytes, sizeof(Sums<Groups>)) + kStageAlignment;
  const int rows = gemm.weight.rows / gemm.assignment.experts, busy = std::min(gemm.assignment.experts, gemm.pairs);
  const dim3 grid(ceil_div(rows, kGemmRows), busy + (gemm.pairs - busy) / (8 * Groups));
  launch<grouped_gemm_kernel<Tile, Groups>, kShared + 8 * Groups * sizeof(int)>(grid, kGemmThreads, kShared, gemm,
                                                                                rows);
}

}  // namespace

// Larger tiles read an expert's weights fewer times, and smaller ones let more blocks share an SM.
void grouped_gemm(const GroupedGemm& gemm) {
  const int usual_pairs = gemm.pairs / gemm.assignment.experts;
  with_tile(gemm.weight, [&](auto kind) {
    using Tile = typename decltype(kind)::Type;
    if constexpr (kWgmma) {
      if (usual_pairs > 56) return run<Tile, 16>(gemm);
    }
    return usual_pairs > 24 ? run<Tile, 8>(gemm) : run<Tile, 4>(gemm);
  });
}

}  // namespace llmc
