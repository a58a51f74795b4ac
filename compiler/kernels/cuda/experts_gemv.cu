// Hopper's grouped GEMV for quantized experts, for steps in which an expert has a few pairs and the time goes to
// reading weights. A unit is one strip of an expert, for a tile of its pairs. Each SM's block has an equal run of the
// units that the routing made. Its warps take them in turn, and never wait for each other: each has a TMA pipeline,
// which runs on into its next unit. With cp.async, every load of the inputs would wait behind the weights.
#include "experts.cuh"

#if LLMC_WGMMA
#include <type_traits>

#include "gemv_tma_mma.cuh"
#include "tma.cuh"

namespace llmc {
namespace {

constexpr int kWarps = 16, kThreads = 32 * kWarps;
constexpr int kBlockStages = 2 * kWarps, kMaxStages = 8;      // the warps that have work share the block's stages
constexpr int kStaticBytes = sizeof(int[kMaxExperts]) + 256;  // the counts and the mbarriers

// A stage holds a slice of both bands of a strip. A band's part is its tiles' codes, then scales, then offsets.
template <class Tile>
struct Layout {
  static constexpr int kSliceTiles = 16 / std::max(4, Tile::kBits);
  static constexpr int kBandBytes = kSliceTiles * Tile::kSlotBytes, kStageBytes = 2 * kBandBytes;
  static constexpr int kScalesAt = kSliceTiles * Tile::kCodeBytes, kScaleBytes = kSliceTiles * Tile::kScaleBytes;
  static constexpr int kBytes = kBlockStages * kStageBytes;

  // Starts to copy the slice from column tile `first` on, of a strip whose bands have `tiles` of them.
  static __device__ __forceinline__ void request(const char* strip, int tiles, int first, unsigned to, unsigned barrier,
                                                 uint64_t policy) {
    if (!elect_one()) return;
    const int count = min(kSliceTiles, tiles - first);
    mbarrier_expect_tx(barrier, 2 * count * Tile::kSlotBytes);
#pragma unroll
    for (int band = 0; band < 2; ++band, strip += tiles * Tile::kSlotBytes, to += kBandBytes) {
      tma_load(to, strip + first * Tile::kCodeBytes, count * Tile::kCodeBytes, barrier, policy);
#pragma unroll
      for (int i = 0; kScalesAt + i * kScaleBytes < kBandBytes; ++i) {
        tma_load(to + kScalesAt + i * kScaleBytes,
                 strip + tiles * Tile::kCodeBytes + (i * tiles + first) * Tile::kScaleBytes, count * Tile::kScaleBytes,
                 barrier, policy);
      }
    }
  }

  static __device__ __forceinline__ Tile take(unsigned stage, int band, int tile) {
    const unsigned lane = threadIdx.x % 32, first = stage + band * kBandBytes;
    return Tile::from_shared(first + tile * Tile::kCodeBytes + Tile::place_of(lane) * 16,
                             first + kScalesAt + tile * Tile::kScaleBytes + lane / Tile::kScaleLanes * sizeof(Pair),
                             kScaleBytes);
  }
};

// Lane (g, t) writes rows g and g + 8 of both bands, for pairs 2t and 2t + 1 of each group of eight. `own_pairs` are
// those at place g of each group.
template <int Groups>
__device__ __forceinline__ void write_unit(const GroupedGemm& gemm, const PairTile& tile,
                                           const int (&own_pairs)[Groups], int band, int strip,
                                           float (&acc)[2][Groups][4]) {
  const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  float* const values = acc[0][0];
  if (gemm.bias) {
#pragma unroll
    for (int i = 0; i < 8 * Groups; ++i)
      values[i] += gemm.bias[(band + i / (4 * Groups)) * kBandRows + i % 4 / 2 * 8 + g];
  }
  activate_expert<4 * Groups>(gemm, values, acc[1][0]);
  if (!gemm.gated) activate<4 * Groups>(gemm.activation, acc[1][0]);
#pragma unroll
  for (int i = 0; i < 2 * Groups; ++i) {
    const int group = i / 2, place = 2 * t + i % 2, pair = __shfl_sync(~0u, own_pairs[group], 4 * place);
    if (8 * group + place >= tile.count) continue;
    Real* const out = gemm.out + int64_t(pair) * gemm.columns + (strip * kStripRows >> gemm.gated) + g;
#pragma unroll
    for (int row = 0; row < 4; ++row) {
      if (row < 2 || !gemm.gated) out[8 * row] = Real(acc[row / 2][group][row % 2 * 2 + i % 2] * gemm.scale);
    }
  }
}

// Goes through one warp's units.
struct Cursor {
  int left, warps;  // units, this one included; and how many lie from one to the next
  int pair_tile, strip;

  // `pair_tiles` is the count of them all.
  __device__ __forceinline__ Cursor(unsigned pair_tiles, unsigned strips, int warp) {
    const unsigned units = pair_tiles * strips, begin = blockIdx.x * units / gridDim.x;
    const unsigned count = (blockIdx.x + 1) * units / gridDim.x - begin;
    // Fewer warps work if that makes their last round fuller, since a few warps alone cannot keep DRAM busy.
    const unsigned rounds = max(1, (count + kWarps - 1) / kWarps);
    warps = (count + rounds - 1) / rounds;
    left = warp < warps ? (count - warp + warps - 1) / warps : 0;
    pair_tile = (begin + warp) / strips, strip = begin + warp - pair_tile * strips;
  }

  // Says whether it came to another tile of pairs.
  __device__ __forceinline__ bool advance(int strips) {
    const bool onwards = (strip += warps) >= strips;
#pragma unroll 1
    for (--left; strip >= strips; strip -= strips) ++pair_tile;
    return onwards;
  }
};

// A warp multiplies slices by dequantizing their tiles.
template <class Tile, int Groups>
struct Dequantizing {
  using Shared = Layout<Tile>;
  unsigned pipeline;
  Eight inputs[Shared::kSliceTiles][Groups][2];

  __device__ __forceinline__ explicit Dequantizing(unsigned pipeline) : pipeline(pipeline) {}

  // Padding columns hold zeros, so any input serves them.
  __device__ __forceinline__ void read_inputs(const Real* const (&rows)[Groups], int first_tile, int width) {
#pragma unroll
    for (int i = 0; i < Shared::kSliceTiles * Groups * 2; ++i) {
      const int tile = i / 2 / Groups, group = i / 2 % Groups;
      const int column = min((first_tile + tile) * kColumnTile + int(threadIdx.x % 4) * 16, width - 16);
      inputs[tile][group][i % 2] = load<Eight>(rows[group] + column + i % 2 * 8);
    }
  }

  __device__ __forceinline__ void multiply_slice(int stage_at, int tiles, float (&acc)[2][Groups][4]) const {
#pragma unroll
    for (int i = 0; i < Shared::kSliceTiles; ++i) {
      Tile weights[2] = {Shared::take(pipeline + stage_at, 0, i), Shared::take(pipeline + stage_at, 1, i)};
      // Beyond a short slice's end, the stage holds anything. A branch would keep the tiles from overlapping.
      if (i && i >= tiles) weights[0].clear(), weights[1].clear();
      multiply(acc, weights, [&](int group, int half) { return inputs[i][group][half]; });
    }
  }

  static __device__ __forceinline__ void finish(float (&)[2][Groups][4]) {}
};

// With half the instructions, by the raw codes. For whole slices of 4-bit integers, and up to eight pairs.
template <bool Zeros>
struct RawCodes {
  using Mma = WarpMma<QuantizedTile<4, Zeros>, 1>;
  Mma warp_mma;

  __device__ __forceinline__ explicit RawCodes(unsigned pipeline) : warp_mma(pipeline) {}

  __device__ __forceinline__ void read_inputs(const Real* const (&rows)[1], int first_tile, int) {
    warp_mma.read_inputs({rows[0] + first_tile * kColumnTile, 0, kGroup}, 1);
  }

  __device__ __forceinline__ void multiply_slice(int stage_at, int, float (&acc)[2][1][4]) {
    warp_mma.compute_zero_terms();
    warp_mma.multiply(stage_at, acc[0]), warp_mma.multiply(stage_at + Mma::kBytes, acc[1]);
  }

  static __device__ __forceinline__ void finish(float (&acc)[2][1][4]) {
#pragma unroll
    for (int i = 0; i < 8; ++i) acc[i / 4][0][i % 4] *= i % 4 < 2 ? Mma::kUpperFactor : Mma::kLowerFactor;
  }
};

template <class Tile, int Groups, class Math>
__global__ void __launch_bounds__(kThreads, 1)
    grouped_gemv_kernel(const __grid_constant__ GroupedGemm gemm, int strips) {
  using Shared = Layout<Tile>;
  extern __shared__ __align__(128) char shared[];
  __shared__ int4 counts[kMaxExperts / 4];
  __shared__ uint64_t mbarriers[kBlockStages];
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0), lane = threadIdx.x % 32;  // tells the compiler it is uniform
  const int tiles = gemm.weight.columns / kColumnTile;
  const uint64_t policy = l2_evict_first();
  if (threadIdx.x < kBlockStages) mbarrier_init(__cvta_generic_to_shared(mbarriers + threadIdx.x));
  gemm.first ? pdl_wait_then_launch() : pdl_launch_dependents();
  if (threadIdx.x < kMaxExperts / 4) counts[threadIdx.x] = gemm.assignment.four_counts(threadIdx.x);
  __syncthreads();

  int pair_tiles = 0;
  for (int i = lane; 4 * i < gemm.assignment.experts; i += 32) pair_tiles += PairTile::tiles_in(counts[i], 8 * Groups);
  pair_tiles = __reduce_add_sync(~0u, pair_tiles);
  const auto tile_at = [&](const Cursor& at) {
    return PairTile(gemm.assignment, at.pair_tile, 8 * Groups, [&](int i) { return counts[i]; });
  };
  Cursor unit(pair_tiles, strips, warp), next = unit;  // to multiply, and to request
  if (!unit.left) return pdl_wait();
  const int stages = min(kMaxStages, kBlockStages / unit.warps);
  const unsigned pipeline = __cvta_generic_to_shared(shared) + warp * stages * Shared::kStageBytes;
  const unsigned barriers = __cvta_generic_to_shared(mbarriers + warp * stages);
  PairTile tile = tile_at(unit);
  int next_expert = tile.expert, next_tile = 0;
  const auto request = [&](int stage) {
    if (!next.left) return;
    const char* strip = gemm.weight.data + int64_t(next_expert * strips + next.strip) * (2 * tiles * Tile::kSlotBytes);
    Shared::request(strip, tiles, next_tile, pipeline + stage * Shared::kStageBytes, barriers + 8 * stage, policy);
    if ((next_tile += Shared::kSliceTiles) < tiles) return;
    next_tile = 0;
    if (next.advance(strips)) next_expert = tile_at(next).expert;
  };
#pragma unroll 1
  for (int stage = 0; stage < stages; ++stage) request(stage);

  int own_pairs[Groups];  // lanes beyond the last pair repeat it
  const Real* rows[Groups];
  const auto read_pairs = [&] {
#pragma unroll
    for (int group = 0; group < Groups; ++group) {
      own_pairs[group] = __ldcg(tile.pairs + min(8 * group + lane / 4, tile.count - 1));
      rows[group] = gemm.x + unsigned(own_pairs[group]) / gemm.pairs_per_input * gemm.weight.columns;
    }
  };
  read_pairs();
  pdl_wait();

  Math math(pipeline);
  int stage = 0, parity = 0;
  while (unit.left) {
    float acc[2][Groups][4] = {};
#pragma unroll 1
    for (int first = 0; first < tiles; first += Shared::kSliceTiles) {
      math.read_inputs(rows, first, gemm.width);
      mbarrier_wait(barriers + 8 * stage, parity);
      math.multiply_slice(stage * Shared::kStageBytes, tiles - first, acc);
      __syncwarp();
      request(stage);
      if (++stage == stages) stage = 0, parity ^= 1;
    }
    Math::finish(acc);
    write_unit(gemm, tile, own_pairs, 2 * (tile.expert * strips + unit.strip), unit.strip, acc);
    if (unit.advance(strips) && unit.left) tile = tile_at(unit), read_pairs();
  }
}

template <class Tile, int Groups, class Math = Dequantizing<Tile, Groups>>
void run(const GroupedGemm& gemm) {
  constexpr int kShared = Layout<Tile>::kBytes;
  launch<grouped_gemv_kernel<Tile, Groups, Math>, kShared + kStaticBytes>(
      sm_count, kThreads, kShared, gemm, gemm.weight.rows / gemm.assignment.experts / kStripRows);
}

}  // namespace

void grouped_gemv(const GroupedGemm& gemm) {
  const Matrix& matrix = gemm.weight;
  const bool few = gemm.pairs <= 4 * gemm.assignment.experts;
  if (few && is_plain_int4(matrix) && gemm.width % kSliceColumns == 0) {
    return matrix.zeros ? run<QuantizedTile<4, true>, 1, RawCodes<true>>(gemm)
                        : run<QuantizedTile<4, false>, 1, RawCodes<false>>(gemm);
  }
  with_tile(matrix, [&](auto kind) {
    using Tile = typename decltype(kind)::Type;
    if constexpr (!std::is_same_v<Tile, DenseTile>) few ? run<Tile, 1>(gemm) : run<Tile, 2>(gemm);
  });
}

}  // namespace llmc

#endif
