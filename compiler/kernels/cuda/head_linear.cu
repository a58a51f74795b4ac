// A matrix for each head. These are a few hundred columns wide, so nothing is split or pipelined: a warp takes some
// bands through all columns, with weights and inputs loaded straight into registers.
#include "linear.cuh"

namespace llmc {
namespace {

constexpr int kWarps = 4, kThreads = 32 * kWarps;

// What goes to the output unchanged, for `count` tokens from `first`. The blocks that have those tokens share it out.
__device__ __forceinline__ void copy_unchanged(const HeadLinear& op, int first, int count) {
  const int in_head = op.width / op.heads, rows = op.weight.rows / op.heads, out_head = rows + op.passed;
  const int passed = op.heads * op.passed, pieces = (passed + op.appended_width) / 8;  // of one token
  for (int piece = blockIdx.x * kThreads + threadIdx.x; piece < count * pieces; piece += gridDim.x * kThreads) {
    const int64_t token = first + piece / pieces;
    const int at = piece % pieces * 8;
    Real* const out = static_cast<Real*>(op.out) + token * op.outputs;
    if (at < passed) {
      const int head = at / op.passed, dim = at % op.passed;
      const Real* from = static_cast<const Real*>(op.x) + token * op.width + (head + 1) * in_head - op.passed + dim;
      store(out + head * out_head + rows + dim, load<Eight>(from));
    } else {
      const Real* from = static_cast<const Real*>(op.appended) + token * op.appended_width + (at - passed);
      store(out + op.heads * out_head + (at - passed), load<Eight>(from));
    }
  }
}

// A warp has `Bands` bands of one head, and the 8 * Groups tokens that blockIdx.y gives. It loads `Depth` tiles of each
// band at once.
template <class Tile, int Bands, int Groups, int Depth>
__global__ void __launch_bounds__(kThreads) head_linear_kernel(const __grid_constant__ HeadLinear op) {
  constexpr int kRows = Bands * kBandRows, kTokens = 8 * Groups;
  __shared__ __align__(16) Real staged[kWarps][kTokens][kRows + 8];  // padded, so that tokens use other banks
  pdl_launch_dependents();
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, first_token = blockIdx.y * kTokens;
  const int tokens = min(kTokens, op.tokens - first_token), tiles = op.weight.columns / kColumnTile;
  // Warps beyond the last row repeat the last one's work, and store nothing.
  const int wanted_row = (blockIdx.x * kWarps + warp) * kRows, first_row = min(wanted_row, op.weight.rows - kRows);
  const int in_head = op.width / op.heads, rows = op.weight.rows / op.heads, head = first_row / rows;

  Tile weights[Depth][Bands];
  const auto load_tiles = [&](int first) {
#pragma unroll
    for (int i = 0; i < Depth * Bands; ++i) {
      const typename Tile::Reader band(op.weight, first_row / kBandRows + i % Bands);
      weights[i / Bands][i % Bands] = band[min(first + i / Bands, tiles - 1)];
    }
  };
  load_tiles(0);
  pdl_wait();

  const Real* const x = static_cast<const Real*>(op.x) + int64_t(first_token) * op.width + head * in_head;
  float sums[Bands][Groups][4] = {};
  for (int first = 0; first < tiles; first += Depth) {
    if (first) load_tiles(first);
#pragma unroll
    for (int i = 0; i < Depth; ++i) {
      const int column = (first + i) * kColumnTile + lane % 4 * 16;
      multiply(sums, weights[i], [&](int group, int half) {
        const Real* from = x + min(8 * group + lane / 4, tokens - 1) * op.width + column + 8 * half;
        return column < in_head - op.passed ? load<Eight>(from) : narrowed(Floats{});
      });
    }
  }

  // The sums pass through shared memory, so that a lane stores eight neighbouring outputs.
#pragma unroll
  for (int i = 0; i < Bands * Groups * 4; ++i) {
    const int band = i / 4 / Groups, group = i / 4 % Groups, c = i % 4;
    staged[warp][8 * group + lane % 4 * 2 + c % 2][band * kBandRows + c / 2 * 8 + lane / 4] =
        Real(sums[band][group][c]);
  }
  __syncwarp();
  Real* const out = static_cast<Real*>(op.out) + int64_t(first_token) * op.outputs + first_row + head * op.passed;
  for (int piece = lane; wanted_row == first_row && piece < tokens * (kRows / 8); piece += 32) {
    const int token = piece / (kRows / 8), row = piece % (kRows / 8) * 8;
    store(out + token * op.outputs + row, load<Eight>(&staged[warp][token][row]));
  }
  copy_unchanged(op, first_token, tokens);
}

template <class Tile, int Bands, int Groups, int Depth>
void run(const HeadLinear& op) {
  const dim3 grid(ceil_div(op.weight.rows, kWarps * Bands * kBandRows), ceil_div(op.tokens, 8 * Groups));
  launch<head_linear_kernel<Tile, Bands, Groups, Depth>>(grid, kThreads, 0, op);
}

}  // namespace

void head_linear(const HeadLinear& op, Scratch) {
  with_tile(op.weight, [&](auto kind) {
    using Tile = typename decltype(kind)::Type;
    // With few tokens the time is latency, so there are many warps, each with many loads in flight.
    op.tokens <= 64 ? run<Tile, 1, 1, 4>(op) : run<Tile, 2, sizeof(Real) == 2 ? 8 : 4, 1>(op);
  });
}

}  // namespace llmc
