// The experts for a token or two, where the time goes to launches and latency more than to bytes. There are only two
// kernels, and every block routes its token itself. The first shares out the strips of the chosen experts' `up`. The
// second shares out the bands of outputs, and takes the chosen experts' `down` side by side as one long row.
#include "experts.cuh"
#include "warp_pipeline.cuh"

namespace llmc {
namespace {

constexpr int kWarps = kSharedPerSm >= 228 << 10 ? 16 : 8, kThreads = 32 * kWarps, kMaxTokens = 2;
constexpr int kPipelineBytes = LLMC_SM < 80 ? 0 : kSharedPerSm >= 164 << 10 ? 7 << 10 : 5 << 10;  // of a warp
constexpr int kMaxInputBytes = kSharedPerSm >= 164 << 10 ? 64 << 10 : kStagedBytes;
constexpr int kMaxUnits = kWarps;        // of a block, so that it has a thread for each output
constexpr int kStaticBytes = 512;        // the choices, and the norm's sums
constexpr int kPrefetchBytes = 3 << 10;  // of the next matrix, by each warp

// A block multiplies one row of inputs by some neighbouring units, of Bands bands each. Its warps take a unit's column
// tiles in turn. Shared memory holds their pipelines; the inputs, [slots, columns]; and the sums,
// [units][kWarps][rows].
template <class Tile, int Bands>
struct BlockGemv {
  using Pipeline = WarpPipeline<Tile, Bands, kPipelineBytes>;
  static constexpr int kRows = Bands * kBandRows, kUnitSums = kWarps * kRows, kInputsAt = kWarps * Pipeline::kBytes;

  static constexpr int shared_bytes(int input_bytes, int units) {
    return kInputsAt + input_bytes + units * kUnitSums * sizeof(float);
  }
  static constexpr int kMaxShared = shared_bytes(kMaxInputBytes, kMaxUnits) + kStaticBytes;

  // A column tile of one of the choices.
  struct Place {
    int unit, slot, tile;
  };

  const Matrix& matrix;
  const Choice* choices;
  int slots, expert_units, first_unit, end_unit, tiles;
  Pipeline pipeline;
  Place start, requested;

  // The block is `part` of so many that share an expert's units. A unit's row runs through `slots` choices, which are
  // not read before request().
  __device__ __forceinline__ BlockGemv(const Matrix& matrix, int expert_units, unsigned part, unsigned parts,
                                       const Choice* choices, int slots)
      : matrix(matrix),
        choices(choices),
        slots(slots),
        expert_units(expert_units),
        first_unit(part * expert_units / parts),
        end_unit((part + 1) * expert_units / parts),
        tiles(matrix.columns / kColumnTile),
        pipeline(memory(), threadIdx.x / 32),
        start(after({first_unit}, threadIdx.x / 32)),
        requested(start) {
    if (start.slot >= slots) requested.unit = end_unit;
  }

  static __device__ __forceinline__ uint4* memory() {
    extern __shared__ uint4 shared[];
    return shared;
  }
  static __device__ __forceinline__ Real* inputs() { return reinterpret_cast<Real*>(memory() + kInputsAt / 16); }

  __device__ __forceinline__ void request() {
    pipeline.fill([&](auto request) { request_next(request); });
  }

  // The whole block calls it, once the inputs are written.
  __device__ __forceinline__ void multiply_all() {
    const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
    __syncthreads();
#pragma unroll 1
    for (int unit = first_unit; unit < end_unit; ++unit) {
      const Real* input = inputs() + warp * kColumnTile + lane % 4 * 16;
      float acc[Bands][1][4] = {};
#pragma unroll 1
      for (Place at{unit, start.slot, start.tile}; at.slot < slots; at = after(at, kWarps)) {
        Tile weights[Bands];
        pipeline.take(weights, matrix, band_of(at), at.tile, [&](auto request) { request_next(request); });
        multiply(acc, weights, [&](int, int half) { return load<Eight>(input + half * 8); });
        input += kWarps * kColumnTile;
      }
#pragma unroll
      for (int i = 0; i < 2 * Bands; ++i) {  // all eight columns of the MMA are the same token
        if (lane % 4 == 0) sums(unit)[warp * kRows + 8 * i + lane / 4] = acc[i / 2][0][i % 2 * 2];
      }
    }
    __syncthreads();
  }

  __device__ __forceinline__ float sum(int unit, int row) const {
    float total = 0;
#pragma unroll
    for (int warp = 0; warp < kWarps; ++warp) total += sums(unit)[warp * kRows + row];
    return total;
  }

 private:
  __device__ __forceinline__ float* sums(int unit) const {
    return reinterpret_cast<float*>(inputs() + slots * matrix.columns) + (unit - first_unit) * kUnitSums;
  }
  __device__ __forceinline__ Place after(Place at, int steps) const {
#pragma unroll 1
    for (at.tile += steps; at.tile >= tiles; at.tile -= tiles) ++at.slot;
    return at;
  }
  __device__ __forceinline__ int band_of(Place at) const {
    return (choices[at.slot].expert * expert_units + at.unit) * Bands;
  }
  template <class Request>
  __device__ __forceinline__ void request_next(Request request) {
    if (requested.unit == end_unit) return;
    request(typename Tile::AsyncLoader(matrix, band_of(requested), requested.tile));
    requested = after(requested, kWarps);
    if (requested.slot >= slots) requested = {requested.unit + 1, start.slot, start.tile};
  }
};

// Block b works for pair b % pairs. `activations` are [pairs, inner], times their experts' weights.
template <class Tile>
__global__ void __launch_bounds__(kThreads, 1)
    up_kernel(const __grid_constant__ Experts op, Linear input, int strips, Real* activations) {
  __shared__ Choice choices[kMaxTopK];
  const unsigned pairs = op.tokens * op.router.top_k, pair = blockIdx.x % pairs, token = pair / op.router.top_k;
  const Choice& choice = choices[pair - token * op.router.top_k];
  BlockGemv<Tile, 2> gemv(op.up, strips, blockIdx.x / pairs, (gridDim.x - pair + pairs - 1) / pairs, &choice, 1);
  const Floats gamma = first_gamma(op.norm, op.width);
  input.x = op.x + token * op.width;
  pdl_wait_then_launch();
  // The input is on its way before the weights, since it would queue behind them.
  if (8 * threadIdx.x < op.width) prefetch_l1(op.x + token * op.width + 8 * threadIdx.x);
  if (threadIdx.x < 32) choices[threadIdx.x] = route(op.router, token);
  __syncthreads();
  if (op.permutation) input.permutation += choice.expert * op.up.columns;
  prepare_input(input, 0, gamma, gemv.inputs());
  gemv.request();

  const int shift = op.gated ? 4 : 5, row = threadIdx.x & ((1 << shift) - 1);  // a thread has one output
  const int strip = gemv.first_unit + (threadIdx.x >> shift);
  const float* bias = op.up_bias + (choice.expert * strips + strip) * kStripRows;
  const bool biased = op.up_bias && strip < gemv.end_unit;
  float value = biased ? bias[row] : 0, other = biased ? bias[row | kBandRows] : 0;
  gemv.multiply_all();
  if (strip >= gemv.end_unit) return;
  value += gemv.sum(strip, row), other += gemv.sum(strip, row | kBandRows);
  activate_expert<1>(op, &value, &other);
  activations[((pair * strips + strip) << shift) + row] = Real(value * choice.weight);
}

// blockIdx.y is the token. `inner` is the width of an expert's activations.
template <class Tile>
__global__ void __launch_bounds__(kThreads, 1)
    down_kernel(const __grid_constant__ Experts op, int bands, const Real* activations, int inner, Partition next) {
  __shared__ Choice choices[kMaxTopK];
  const int token = blockIdx.y, top_k = op.router.top_k, columns = op.down.columns;
  pdl_launch_dependents();
  BlockGemv<Tile, 1> gemv(op.down, bands, blockIdx.x, gridDim.x, choices, top_k);
  if (threadIdx.x < 32) choices[threadIdx.x] = route(op.router, token);
  __syncthreads();
  gemv.request();
  const int row = gemv.first_unit * kBandRows + threadIdx.x, at = token * op.width + row;  // a thread has one output
  const bool has_output = row < min(gemv.end_unit * kBandRows, op.width);
  float out = 0;
  if (has_output) {
    if (op.residual) out = __ldcg(op.residual + at);
    if (op.shared) out += shared_weight(op, token) * __ldcg(op.shared + at);
    for (int slot = 0; op.down_bias && slot < top_k; ++slot)
      out += choices[slot].weight * op.down_bias[choices[slot].expert * bands * kBandRows + row];
  }
  pdl_wait();

#pragma unroll 2
  for (unsigned i = 8 * threadIdx.x; i < top_k * columns; i += 8 * kThreads) {
    const int slot = i / columns, column = min(int(i - slot * columns), inner - 8);  // padding columns hold zeros
    store(gemv.inputs() + i, load<Eight>(activations + (token * top_k + slot) * inner + column));
  }
  if (token == 0) next.prefetch(threadIdx.x / 32, kPrefetchBytes);
  gemv.multiply_all();
  if (has_output) op.out[at] = out + gemv.sum(row / kBandRows, row % kBandRows);
}

int up_input_bytes(const Experts& op) { return op.up.columns * sizeof(Real); }
int down_input_bytes(const Experts& op) { return op.router.top_k * op.down.columns * sizeof(Real); }

void run_up(const Experts& op, int strips, Real* activations) {
  const int pairs = op.tokens * op.router.top_k;
  const int blocks = std::clamp<int>(sm_count, pairs * ceil_div(strips, kMaxUnits), pairs * strips);
  with_tile(op.up, [&](auto kind) {
    using Tile = typename decltype(kind)::Type;
    using Gemv = BlockGemv<Tile, 2>;
    const int bytes = Gemv::shared_bytes(up_input_bytes(op), ceil_div(strips, blocks / pairs));
    launch<up_kernel<Tile>, Gemv::kMaxShared>(blocks, kThreads, bytes, op, input_of(op), strips, activations);
  });
}

void run_down(const Experts& op, const Real* activations, int inner) {
  const int bands = op.down.rows / op.router.experts / kBandRows;
  const int blocks = std::clamp<int>(sm_count / op.tokens, ceil_div(bands, kMaxUnits), bands);
  with_tile(op.down, [&](auto kind) {
    using Tile = typename decltype(kind)::Type;
    using Gemv = BlockGemv<Tile, 1>;
    const int bytes = Gemv::shared_bytes(down_input_bytes(op), ceil_div(bands, blocks));
    launch<down_kernel<Tile>, Gemv::kMaxShared>(dim3(blocks, op.tokens), kThreads, bytes, op, bands, activations, inner,
                                                partition_after(op));
  });
}

}  // namespace

bool experts_fused_supports(const Experts& op) {
  return op.tokens <= kMaxTokens && std::max(up_input_bytes(op), down_input_bytes(op)) <= kMaxInputBytes;
}

void experts_fused(const Experts& op, Scratch scratch) {
  const int up_rows = op.up.rows / op.router.experts, inner = up_rows >> op.gated;
  Real* const activations = scratch.take<Real>(op.tokens * op.router.top_k * inner);
  run_up(op, up_rows / kStripRows, activations);
  run_down(op, activations, inner);
}

}  // namespace llmc
