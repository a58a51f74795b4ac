// The GEMV, for up to 16 tokens, which is bound by reading the weights. A block works through its bands a unit (one
// band or two) at a time. Its warps split the unit's K, a tile each in turn, and add up their sums through shared
// memory. Each warp has its own cp.async pipeline.
#include "linear.cuh"
#include "gemv_partition.cuh"
#include "warp_pipeline.cuh"

namespace llmc {
namespace {

constexpr int kWarps = 8;
constexpr int kThreads = 32 * kWarps;
// For a block's pipelines. Two blocks should fill an SM's shared memory: if a third fitted, PDL would pile blocks on
// the SMs that fall free first, and leave others empty.
constexpr int kPipelineBytes = (kSharedPerSm >= 228 << 10   ? 80
                                : kSharedPerSm >= 164 << 10 ? 40
                                : LLMC_SM >= 80             ? 32
                                                            : 0)
                               << 10;

constexpr int kPrefetchBytes = 8 << 10;  // of the next matrix, by each warp

// Shared memory holds the warps' pipelines; the sums, [tokens][kWarps][kSumRow]; and staged inputs.
template <class Tile, int Bands>
struct Layout {
  using Pipeline = WarpPipeline<Tile, Bands, kPipelineBytes / kWarps>;
  static constexpr int kSumsAt = kWarps * Pipeline::kBytes;
  static constexpr int kSumRow = Bands * kBandRows;
  static constexpr int kTokenSums = kWarps * kSumRow + 4;  // padded, so that neighbouring tokens use other banks
};

template <class Tile, int Bands, int Groups, bool Staged>
__global__ void __launch_bounds__(kThreads, 2)
    gemv_kernel(Linear op, const Real* prepared, Partition own, Partition next) {
  using Shared = Layout<Tile, Bands>;
  extern __shared__ uint4 shared[];
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0), lane = threadIdx.x % 32;  // tells the compiler it is uniform
  const int columns = op.weight.columns, tiles = columns / kColumnTile;
  const int first_unit = own.first_unit(blockIdx.x), end_unit = own.first_unit(blockIdx.x + 1);
  typename Shared::Pipeline pipeline(shared, warp);
  float* const partial = reinterpret_cast<float*>(shared) + Shared::kSumsAt / 4;
  pdl_launch_dependents();

  typename Tile::AsyncLoader loader(op.weight, first_unit * Bands, warp);
  const int own_tiles = (tiles - warp + kWarps - 1) / kWarps;
  int units_left = own_tiles ? end_unit - first_unit : 0, tiles_left = own_tiles;  // to request
  const auto request_next = [&](auto request) {
    if (!units_left) return;
    request(loader);
    loader.move(0, kWarps);
    if (!--tiles_left) {
      loader.move(Bands, -own_tiles * kWarps);
      tiles_left = own_tiles;
      if (!--units_left) next.prefetch(warp, kPrefetchBytes);
    }
  };
  const Floats gamma = Staged ? first_gamma(op.norm, op.width) : Floats{};
  pipeline.fill(request_next);
  pdl_wait();

  const Real* x = prepared;
  if constexpr (Staged) {
    Real* staged = reinterpret_cast<Real*>(partial + op.tokens * Shared::kTokenSums);
    for (int token = 0; token < op.tokens; ++token) prepare_input(op, token, gamma, staged);
    __syncthreads();
    x = staged;
  }
  int inputs[Groups];  // lanes beyond the last token repeat it
#pragma unroll
  for (int group = 0; group < Groups; ++group)
    inputs[group] = min(8 * group + lane / 4, op.tokens - 1) * columns + lane % 4 * 16;
  const auto input = [&](int tile, int group, int half) {
    return load<Eight>(x + (inputs[group] + tile * kColumnTile + half * 8));
  };
  Eight ahead[Groups][2];  // from global memory, inputs are read one tile early
#pragma unroll
  for (int i = 0; i < (Staged ? 0 : 2 * Groups); ++i) ahead[i / 2][i % 2] = input(min(warp, tiles - 1), i / 2, i % 2);

  // A thread has one output of each unit, for at most two tokens.
  const int shift = op.gated || Bands == 1 ? 4 : 5, row = threadIdx.x & ((1 << shift) - 1),
            first_token = threadIdx.x >> shift;
  for (int unit = first_unit; unit < end_unit; ++unit) {
    const int output = (unit << shift) + row, tokens = output < op.outputs ? op.tokens : 0;
    const float first_residual = first_token < tokens ? residual_of(op, first_token, output) : 0;  // read early
    float sums[Bands][Groups][4] = {};
#pragma unroll 1
    for (int tile = warp; tile < tiles; tile += kWarps) {
      Tile weights[Bands];
      pipeline.take(weights, op.weight, unit * Bands, tile, request_next);
      multiply(sums, weights, [&](int group, int half) {
        if (Staged) return input(tile, group, half);
        const Eight now = ahead[group][half];
        ahead[group][half] = input(tile + kWarps < tiles ? tile + kWarps : warp, group, half);
        return now;
      });
    }

    if (unit != first_unit) __syncthreads();  // the previous unit's sums have been read
#pragma unroll
    for (int i = 0; i < Bands * Groups * 4; ++i) {
      const int band = i / 4 / Groups, group = i / 4 % Groups, part = i % 4,
                token = 8 * group + lane % 4 * 2 + part % 2;
      const int at = token * Shared::kTokenSums + warp * Shared::kSumRow + band * kBandRows + part / 2 * 8 + lane / 4;
      if (token < op.tokens) partial[at] = sums[band][group][part];
    }
    __syncthreads();
    for (int token = first_token; token < tokens; token += kThreads >> shift) {
      const float* from = partial + token * Shared::kTokenSums + row;
      float value = 0, other = 0;
#pragma unroll
      for (int i = 0; i < kWarps; ++i) {
        value += from[i * Shared::kSumRow];
        if (Bands == 2 && op.gated) other += from[i * Shared::kSumRow + kBandRows];
      }
      value = activated(op, token, row_of(op, output), value, other);
      write_output(op, token, output, value + (token == first_token ? first_residual : residual_of(op, token, output)));
    }
  }
}

template <class Tile, int Bands, int Groups, bool Staged>
void run(const Linear& op, const Real* x, int blocks) {
  using Shared = Layout<Tile, Bands>;
  constexpr int kSumBytes = Shared::kTokenSums * sizeof(float);  // for each token
  constexpr int kMaxShared =
      Shared::kSumsAt + (Staged ? kStagedTokens * kSumBytes + kStagedBytes + kBlockSumBytes : 8 * Groups * kSumBytes);
  const int token_bytes = kSumBytes + (Staged ? op.weight.columns * sizeof(Real) : 0);
  const int shared_bytes = Shared::kSumsAt + op.tokens * token_bytes;
  const Partition own = Partition::of(op.weight, Bands, blocks);
  launch<gemv_kernel<Tile, Bands, Groups, Staged>, kMaxShared>(own.blocks, kThreads, shared_bytes, op, x, own,
                                                               next_partition(own));
}

}  // namespace

void gemv(const Linear& op, const Real* x) {
  const int blocks = sm_count * 2, strips = op.weight.rows / kStripRows;
  // Two bands to a unit halve the reads of the input, but may balance worse over the blocks.
  const bool two = op.gated || 2 * ceil_div(strips, blocks) <= 1.1 * ceil_div(2 * strips, blocks);
  with_tile(op.weight, [&](auto kind) {
    using Tile = typename decltype(kind)::Type;
    if (!x) return two ? run<Tile, 2, 1, true>(op, x, blocks) : run<Tile, 1, 1, true>(op, x, blocks);
    if (op.tokens <= 8) return two ? run<Tile, 2, 1, false>(op, x, blocks) : run<Tile, 1, 1, false>(op, x, blocks);
    return two ? run<Tile, 2, 2, false>(op, x, blocks) : run<Tile, 1, 2, false>(op, x, blocks);
  });
}

}  // namespace llmc
