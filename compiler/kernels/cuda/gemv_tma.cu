// Hopper's GEMV for large quantized matrices. Its DRAM is so fast that instruction issue becomes the limit, so a warp
// keeps its inputs in registers and reuses them for many bands, while TMA brings the weights.
//
// One block fills an SM, so that PDL cannot pile two on one and leave another empty. The warps split K into slices of
// 256 columns, one each; a matrix with more slices than warps takes several rounds. A pass takes as many of the block's
// bands through all rounds as there is room for sums, and then reduces over the warps.
#include <type_traits>

#include "linear.cuh"

#if LLMC_WGMMA
#include "gemv_partition.cuh"
#include "gemv_tma_inputs.cuh"

namespace llmc {
namespace {

constexpr int kWarps = kTmaWarps, kThreads = 32 * kWarps;
// Slices that a warp has in flight. More are slower: loads in flight delay all behind them, the inputs' included.
constexpr int kStages = 2;
constexpr int kBandSums = kWarps * 32;  // floats for a band and two tokens: [kWarps][8 g][4]
constexpr int kMaxSums = 32;            // bands times pairs of tokens in a pass
constexpr int kPrefetchBytes = 2304;    // of the next matrix, by each warp
constexpr int kStaticBytes = 1024;      // the mbarriers, and the norms' sums of squares
constexpr int kMaxDynamicShared = kMaxSharedPerBlock - kStaticBytes;

struct Pass {
  int bands;
  int shift;  // a token's outputs go to 2^shift threads

  __host__ __device__ int pair_sums() const { return bands * kBandSums + 4; }  // padded, so that pairs use other banks
};

// A block's shared memory is the warps' pipelines, [kWarps][kStages] slices; what Inputs needs; and from byte `sums_at`
// on, the sums of each pair of tokens.
template <class Tile, int TokenGroups, class Inputs>
__global__ void __launch_bounds__(kThreads, 1)
    gemv_tma_kernel(Linear op, Grouped x, Partition own, Partition next, Pass pass, int sums_at) {
  using Mma = WarpMma<Tile, TokenGroups>;
  constexpr bool kRounds = Inputs::kRounds;
  extern __shared__ __align__(128) char shared[];
  __shared__ uint64_t mbarriers[kWarps][kStages];
  pdl_launch_dependents();
  // The shuffles tell the compiler that these are uniform, and keep it from working them out again for each band.
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0), lane = threadIdx.x % 32;
  const unsigned pipeline =
      __shfl_sync(~0u, unsigned(__cvta_generic_to_shared(shared)) + warp * kStages * Mma::kBytes, 0);
  const unsigned barriers = __shfl_sync(~0u, unsigned(__cvta_generic_to_shared(mbarriers[warp])), 0);
  const int slices = unsigned(op.weight.columns) / kSliceColumns, band_bytes = slices * Mma::kBytes;
  const int first_band = own.first_unit(blockIdx.x) << op.gated, end_band = own.first_unit(blockIdx.x + 1) << op.gated;
  const uint64_t policy = l2_evict_first();
  if (elect_one()) {
#pragma unroll
    for (int stage = 0; stage < kStages; ++stage) mbarrier_init(barriers + 8 * stage);
  }
  __syncwarp();

  int next_pass = first_band, next_band = warp < slices ? first_band : end_band, next_slice = warp;  // to request
  const auto request = [&](int stage) {
    if (next_band == end_band) return;
    const unsigned to = pipeline + stage * Mma::kBytes, barrier = barriers + 8 * stage;
    const char* band = own.data + int64_t(next_band) * band_bytes;
    const char* scales = band + (slices * Mma::kCodeBytes + next_slice * Mma::kScaleBytes);
    if (elect_one()) {
      mbarrier_expect_tx(barrier, Mma::kBytes);
      tma_load(to, band + next_slice * Mma::kCodeBytes, Mma::kCodeBytes, barrier, policy);
#pragma unroll
      for (int i = 0; i <= Tile::kZeros; ++i) {
        tma_load(to + Mma::kCodeBytes + i * Mma::kScaleBytes, scales + i * slices * Mma::kScaleBytes, Mma::kScaleBytes,
                 barrier, policy);
      }
    }
    if (++next_band == min(next_pass + pass.bands, end_band) && kRounds) {
      if ((next_slice += kWarps) >= slices) next_slice = warp, next_pass = next_band;
      next_band = next_pass;
    }
  };
  request(0);  // the inputs' loads would queue behind both stages, so the second is requested only after them
  Inputs inputs(op, warp, shared + kWarps * kStages * Mma::kBytes);
  pdl_wait();

  float* const partial = reinterpret_cast<float*>(shared + sums_at);
  Mma warp_mma(pipeline);
  inputs.start(op, x, min(warp, slices - 1), warp_mma);
  request(1);
  if (!kRounds) warp_mma.compute_zero_terms();

  const unsigned own_sums = shared_address(partial + lane % 4 * pass.pair_sums() + warp * 32 + lane / 4 * 4);
  const auto add_sums = [&](int band, const float (&sums)[TokenGroups][4], bool first) {
#pragma unroll
    for (int i = 0; i < TokenGroups; ++i) {
      if (8 * i + lane % 4 * 2 >= op.tokens) continue;
      float4& to = in_shared<float4>(own_sums + (4 * i * pass.pair_sums() + band * kBandSums) * sizeof(float));
      const float4 old = first ? float4{-0.f, -0.f, -0.f, -0.f} : to;  // unlike 0, -0 needs no adding
      to = {old.x + sums[i][0] * Mma::kUpperFactor, old.y + sums[i][1] * Mma::kUpperFactor,
            old.z + sums[i][2] * Mma::kLowerFactor, old.w + sums[i][3] * Mma::kLowerFactor};
    }
  };
  for (int band = 0; warp >= slices && band < pass.bands; ++band) add_sums(band, {}, true);

  const int first_token = threadIdx.x >> pass.shift, place = threadIdx.x & ((1 << pass.shift) - 1);
  int stage = 0, parity = 0;
  for (int first = first_band; first < end_band; first += pass.bands) {
    const int bands = min(pass.bands, end_band - first), output = (first * kBandRows >> op.gated) + place;
    const int tokens = place < bands * kBandRows >> op.gated && output < op.outputs ? op.tokens : 0;
    const float first_residual = first_token < tokens ? residual_of(op, first_token, output) : 0;  // read early
    const bool last = first + bands == end_band;

    for (int slice = warp; slice < slices; slice += kWarps) {
      if constexpr (kRounds) {
        if (slice != warp || first != first_band) inputs.start(op, x, slice, warp_mma);
        inputs.finish(op, x, slice + kWarps < slices ? slice + kWarps : last ? -1 : warp, warp_mma);
        warp_mma.compute_zero_terms();
      }
#pragma unroll 1
      for (int band = 0; band < bands; ++band) {
        mbarrier_wait(barriers + 8 * stage, parity);
        float sums[TokenGroups][4] = {};
        warp_mma.multiply(stage * Mma::kBytes, sums);
        __syncwarp();
        request(stage);
        if (++stage == kStages) stage = 0, parity ^= 1;
        add_sums(band, sums, !kRounds || slice == warp);
      }
      if (!kRounds) break;
    }
    if (last) next.prefetch(warp, kPrefetchBytes);

    __syncthreads();
    const float* const place_sums =
        partial + (place / kBandRows << op.gated) * kBandSums + place % 8 * 4 + place % kBandRows / 8 * 2;
    for (int token = first_token; token < tokens; token += kThreads >> pass.shift) {
      const float* from = place_sums + token / 2 * pass.pair_sums() + token % 2;
      float value = 0, other = 0;
#pragma unroll
      for (int i = 0; i < kWarps; ++i) value += from[32 * i];
      if (op.gated) {
#pragma unroll
        for (int i = 0; i < kWarps; ++i) other += from[kBandSums + 32 * i];
      }
      // The common cases go round activated(), whose branches take a few percent of the time with 16 tokens.
      if (!op.added && !op.bias && op.gated && op.activation == kSilu) {
        static_cast<Real*>(op.out)[token * op.outputs + output] = Real(__fdividef(value, 1 + __expf(-value)) * other);
        continue;
      }
      if (op.added || op.bias || op.gated || op.activation != kIdentity) {
        value = activated(op, token, row_of(op, output), value, other);
      }
      write_output(op, token, output, value + (token == first_token ? first_residual : residual_of(op, token, output)));
    }
    if (!last) __syncthreads();
  }
}

// The partition of the rows, and the layout of a block's shared memory.
template <class Tile, int TokenGroups, class Inputs>
struct Layout {
  Partition own;
  Pass pass;
  int sums_at, bytes;

  explicit Layout(const Linear& op) : own(Partition::of(op.weight, 1 + op.gated, sm_count)) {
    const int pairs = ceil_div(op.tokens, 2), max_bands = (own.units_each + !!own.larger_blocks) << op.gated;
    pass = {std::min(max_bands, kMaxSums / pairs / 2 * 2), 0};
    while (1 << pass.shift < pass.bands * kBandRows >> op.gated) ++pass.shift;
    sums_at = kWarps * kStages * WarpMma<Tile, TokenGroups>::kBytes + Inputs::shared_bytes(op.tokens);
    bytes = sums_at + pairs * pass.pair_sums() * sizeof(float);
  }
};

template <class Tile, int TokenGroups, class Inputs>
void run(const Linear& op, const Grouped& x) {
  const auto [own, pass, sums_at, bytes] = Layout<Tile, TokenGroups, Inputs>(op);
  constexpr int kSumBytes = (kMaxSums * kBandSums + 4 * kGemvTokens / 2) * sizeof(float);
  constexpr int kWorstCase =
      kWarps * kStages * WarpMma<Tile, TokenGroups>::kBytes + Inputs::shared_bytes(8 * TokenGroups) + kSumBytes;
  // choose() takes TmaInputs only where they fit.
  constexpr int kMaxShared = (std::is_same_v<Inputs, TmaInputs> ? kMaxDynamicShared : kWorstCase) + kStaticBytes;
  launch<gemv_tma_kernel<Tile, TokenGroups, Inputs>, kMaxShared>(own.blocks, kThreads, bytes, op, x, own,
                                                                 next_partition(own), pass, sums_at);
}

template <class Tile>
void choose(const Linear& op, const Grouped& x) {
  using OneRound = DirectInputs<false>;
  using Rounds = DirectInputs<true>;
  const bool rounds = op.weight.columns > kRoundColumns;
  if (op.tokens > 8) return rounds ? run<Tile, 2, Rounds>(op, x) : run<Tile, 2, OneRound>(op, x);
  if (rounds) {
    const bool copied = x.group_stride == kGroup && Layout<Tile, 1, TmaInputs>(op).bytes <= kMaxDynamicShared;
    return copied ? run<Tile, 1, TmaInputs>(op, x) : run<Tile, 1, Rounds>(op, x);
  }
  if (!gemv_tma_fuses_norm(op)) return run<Tile, 1, OneRound>(op, x);
  op.tokens == 1 ? run<Tile, 1, NormedToken>(op, x) : run<Tile, 1, NormedInputs>(op, x);
}

constexpr bool has_kernel(int bits, Coding coding) { return (bits >= 4 && bits <= 6) || coding == kFp8; }

}  // namespace

bool gemv_tma_supports(const Linear& op) {
  const Matrix& matrix = op.weight;
  if (!has_kernel(matrix.bits, Coding(matrix.coding))) return false;
  return matrix.columns % kSliceColumns == 0 && matrix.columns >= kRoundColumns / 2;
}

bool gemv_tma_fuses_norm(const Linear& op) {
  const bool plain = op.norm.weight && !op.norm.bias && !op.permutation && op.width == op.weight.columns;
  return plain && op.tokens <= 8 && op.width <= kRoundColumns;
}

void gemv_tma(const Linear& op, const Grouped& x) {
  with_tile(op.weight, [&](auto kind) {
    using Tile = typename decltype(kind)::Type;
    if constexpr (has_kernel(Tile::kBits, Tile::kCoding)) choose<Tile>(op, x);
  });
}

}  // namespace llmc

#endif
