// Hopper's product for a few tokens and a large 4-bit matrix. Its memory is so fast that instructions become the limit,
// so a warp keeps its inputs in registers and takes them through many bands, while bulk copies bring the weights.
//
// One block fills a multiprocessor. Its warps have one run each of a band, or take several rounds if it is wider. A
// pass takes some of the block's bands through all rounds, and then adds up the warps' sums.
#include <type_traits>

#include "linear.cuh"

#if LLMC_SM == 90 && LLMC_DTYPE != 0
#include "gemv_partition.cuh"
#include "gemv_tma_inputs.cuh"

namespace llmc {
namespace {

constexpr int kWarps = kStreamWarps, kThreads = 32 * kWarps;
constexpr int kDepth = 3;               // runs that a warp has in flight
constexpr int kBandSums = kWarps * 32;  // floats for a band and two tokens: [kWarps][8 g] times a lane's four
constexpr int kMostSums = 32;           // bands times pairs of tokens in a pass
constexpr int kNextBytes = 2304;        // what a warp asks for of the next matrix
constexpr int kStaticBytes = 1024;      // the mbarriers, and the norms' sums of squares
constexpr int kMostShared = kMaxSharedPerBlock - kStaticBytes;

struct Pass {
  int bands;
  int shift;  // a token's outputs go to 2^shift threads

  __host__ __device__ int pair_sums() const { return bands * kBandSums + 4; }  // padded, so that pairs use other banks
};

// A block's shared memory is the warps' rings, [kWarps][kDepth] runs; the Inputs' own; and from byte `sums_at` on, the
// sums of each pair of tokens.
template <bool Zeros, int Eights, class Inputs>
__global__ void __launch_bounds__(kThreads, 1)
    streamed(Linear op, Grouped x, Shares own, Shares next, Pass pass, int sums_at) {
  using Product = RunProduct<Zeros, Eights>;
  constexpr bool kRounds = Inputs::kRounds;
  extern __shared__ __align__(128) char shared[];
  __shared__ uint64_t arrivals[kWarps][kDepth];
  pdl_launch_dependents();
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0), lane = threadIdx.x % 32;  // so, it is known to be uniform
  const unsigned ring = __cvta_generic_to_shared(shared) + warp * kDepth * Product::kBytes;
  const unsigned barriers = __cvta_generic_to_shared(arrivals[warp]);
  const int runs = unsigned(op.weight.columns) / kRunColumns, band_bytes = runs * Product::kBytes;
  const int first_band = own.first_unit(blockIdx.x) << op.gated, end_band = own.first_unit(blockIdx.x + 1) << op.gated;
  const uint64_t policy = read_once();
  if (elected()) {
#pragma unroll
    for (int slot = 0; slot < kDepth; ++slot) open_barrier(barriers + 8 * slot);
  }
  __syncwarp();

  int next_pass = first_band, next_band = warp < runs ? first_band : end_band, next_run = warp;  // to request
  const auto request = [&](int slot) {
    if (next_band == end_band) return;
    const unsigned to = ring + slot * Product::kBytes, barrier = barriers + 8 * slot;
    const char* band = own.data + int64_t(next_band) * band_bytes;
    const char* scales = band + (runs * Product::kCodeBytes + next_run * Product::kScaleBytes);
    if (elected()) {
      expect_bytes(barrier, Product::kBytes);
      copy_range(to, band + next_run * Product::kCodeBytes, Product::kCodeBytes, barrier, policy);
#pragma unroll
      for (int i = 0; i <= Zeros; ++i) {
        copy_range(to + Product::kCodeBytes + i * Product::kScaleBytes, scales + i * runs * Product::kScaleBytes,
                   Product::kScaleBytes, barrier, policy);
      }
    }
    if (++next_band == min(next_pass + pass.bands, end_band) && kRounds) {
      if ((next_run += kWarps) >= runs) next_run = warp, next_pass = next_band;
      next_band = next_pass;
    }
  };
  // The inputs will queue behind these requests, so the ring is filled only after them.
  request(0);
  request(1);
  Inputs inputs(op, warp, shared + kWarps * kDepth * Product::kBytes);
  pdl_wait();

  float* const partial = reinterpret_cast<float*>(shared + sums_at);
  Product product(ring);
  inputs.start(op, x, min(warp, runs - 1), product);
  request(2);
  if (!kRounds) product.find_starts();

  const unsigned own_sums = shared_address(partial + lane % 4 * pass.pair_sums() + warp * 32 + lane / 4 * 4);
  const auto add_sums = [&](int band, const float(&sums)[Eights][4], bool first) {
#pragma unroll
    for (int i = 0; i < Eights; ++i) {
      if (8 * i + lane % 4 * 2 >= op.tokens) continue;
      float4& to = in_shared<float4>(own_sums + (4 * i * pass.pair_sums() + band * kBandSums) * sizeof(float));
      const float4 old = first ? float4{} : to;
      to = {old.x + sums[i][0] * Product::kUpperFactor, old.y + sums[i][1] * Product::kUpperFactor,
            old.z + sums[i][2] * Product::kLowerFactor, old.w + sums[i][3] * Product::kLowerFactor};
    }
  };
  for (int band = 0; warp >= runs && band < pass.bands; ++band) add_sums(band, {}, true);

  const int first_token = threadIdx.x >> pass.shift, place = threadIdx.x & ((1 << pass.shift) - 1);
  int slot = 0, odd = 0;
  for (int first = first_band; first < end_band; first += pass.bands) {
    const int bands = min(pass.bands, end_band - first), output = (first * kBandRows >> op.gated) + place;
    const int tokens = place < bands * kBandRows >> op.gated && output < op.outputs ? op.tokens : 0;
    const float first_residual = first_token < tokens ? residual_of(op, first_token, output) : 0;  // read early
    const bool last = first + bands == end_band;

    for (int run = warp; run < runs; run += kWarps) {
      if constexpr (kRounds) {
        if (run != warp || first != first_band) inputs.start(op, x, run, product);
        inputs.finish(op, x, run + kWarps < runs ? run + kWarps : last ? -1 : warp, product);
        product.find_starts();
      }
#pragma unroll 1
      for (int band = 0; band < bands; ++band) {
        await_phase(barriers + 8 * slot, odd);
        float sums[Eights][4] = {};
        product.multiply(slot * Product::kBytes, sums);
        __syncwarp();
        request(slot);
        if (++slot == kDepth) slot = 0, odd ^= 1;
        add_sums(band, sums, !kRounds || run == warp);
      }
      if (!kRounds) break;
    }
    if (last) next.prefetch(warp, kNextBytes);

    __syncthreads();
    const float* const place_sums =
        partial + (place / kBandRows << op.gated) * kBandSums + place % 8 * 4 + place % kBandRows / 8 * 2;
    for (int token = first_token; token < tokens; token += kThreads >> pass.shift) {
      const float* from = place_sums + token / 2 * pass.pair_sums() + token % 2;
      float value = 0, other = 0;
#pragma unroll
      for (int i = 0; i < kWarps; ++i) {
        value += from[32 * i];
        if (op.gated) other += from[kBandSums + 32 * i];
      }
      value = activated(op, row_of(op, output), value, other);
      write_output(op, token, output, value + (token == first_token ? first_residual : residual_of(op, token, output)));
    }
    if (!last) __syncthreads();
  }
}

// How a product is shared out, and what a block keeps in its shared memory.
template <bool Zeros, int Eights, class Inputs>
struct Layout {
  Shares own;
  Pass pass;
  int sums_at, bytes;

  explicit Layout(const Linear& op) : own(Shares::of(op.weight, 1 + op.gated, sm_count)) {
    const int pairs = ceil_div(op.tokens, 2), most_bands = (own.units_each + !!own.larger_blocks) << op.gated;
    pass = {std::min(most_bands, kMostSums / pairs / 2 * 2), 0};
    while (1 << pass.shift < pass.bands * kBandRows >> op.gated) ++pass.shift;
    sums_at = kWarps * kDepth * RunProduct<Zeros, Eights>::kBytes + Inputs::shared_bytes(op.tokens);
    bytes = sums_at + pairs * pass.pair_sums() * sizeof(float);
  }
};

template <bool Zeros, int Eights, class Inputs>
void run(const Linear& op, const Grouped& x) {
  const auto [own, pass, sums_at, bytes] = Layout<Zeros, Eights, Inputs>(op);
  constexpr int kSumBytes = (kMostSums * kBandSums + 4 * kNarrowTokens / 2) * sizeof(float);
  constexpr int kWorstCase =
      kWarps * kDepth * RunProduct<Zeros, Eights>::kBytes + Inputs::shared_bytes(8 * Eights) + kSumBytes;
  // choose() takes CopiedInputs only where they fit.
  constexpr int kMaxShared = (std::is_same_v<Inputs, CopiedInputs> ? kMostShared : kWorstCase) + kStaticBytes;
  launch<streamed<Zeros, Eights, Inputs>, kMaxShared>(own.blocks, kThreads, bytes, op, x, own, successor(own), pass,
                                                      sums_at);
}

template <bool Zeros>
void choose(const Linear& op, const Grouped& x) {
  using OneRound = DirectInputs<false>;
  using Rounds = DirectInputs<true>;
  const bool rounds = op.weight.columns > kRoundColumns;
  if (op.tokens > 8) return rounds ? run<Zeros, 2, Rounds>(op, x) : run<Zeros, 2, OneRound>(op, x);
  if (rounds) {
    const bool copied = x.group_stride == kGroup && Layout<Zeros, 1, CopiedInputs>(op).bytes <= kMostShared;
    return copied ? run<Zeros, 1, CopiedInputs>(op, x) : run<Zeros, 1, Rounds>(op, x);
  }
  if (!stream_norms(op)) return run<Zeros, 1, OneRound>(op, x);
  op.tokens == 1 ? run<Zeros, 1, NormedInput>(op, x) : run<Zeros, 1, NormedInputs>(op, x);
}

}  // namespace

bool streams(const Linear& op) {
  const Matrix& matrix = op.weight;
  return matrix.bits == 4 && matrix.columns % kRunColumns == 0 && matrix.columns >= kRoundColumns / 2;
}

bool stream_norms(const Linear& op) {
  const bool plain = op.norm.weight && !op.norm.bias && !op.permutation && op.width == op.weight.columns;
  return plain && op.tokens <= 8 && op.width <= kRoundColumns;
}

void stream_product(const Linear& op, const Grouped& x) {
  op.weight.zeros ? choose<true>(op, x) : choose<false>(op, x);
}

}  // namespace llmc

#endif
