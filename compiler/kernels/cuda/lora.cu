// LoRA's term of linear(), for any mix of adapters, in two launches before the matrix's own.
//
// A group's 16 tokens are the M of every MMA. The shrink kernel multiplies them by A, with split-K. The expand kernel
// adds up the splits and multiplies by B. With few tokens both are bound by latency, so the shrink kernel also takes
// the place of the norm's, and the expand kernel prefetches the next matrix's adapters into L2.
#include "lora.h"
#include "norm.cuh"

namespace llmc {
namespace {

constexpr int kShrinkWarps = 16, kShrinkThreads = 32 * kShrinkWarps;
constexpr int kStepColumns = kShrinkWarps * kColumnTile;  // that a block of the shrink kernel takes at a time
constexpr int kMaxSplits = 16;
constexpr int kMaxSplitBlocks = 256;  // split-K stops at about so many blocks

constexpr int kExpandWarps = 8, kExpandThreads = 32 * kExpandWarps;
constexpr int kFewTokens = 64;
constexpr int kPrefetchBlocks = 24;  // that share a group's prefetch, at least

// What the shrink kernel leaves.
struct Shrunk {
  float* sums;    // [groups][splits][kLoraTokens][ranks]
  float* scales;  // [tokens], or null: the RMS norm's factor, which the sums still lack
  int splits;
};

struct alignas(2 * sizeof(Pair)) Four {
  Pair pair[2];
};

// A lane's 16 neighbouring columns of a tile.
struct Sixteen {
  Eight half[2];

  __device__ __forceinline__ Pair pair(int index) const { return half[index / 4].pair[index % 4]; }
};

__device__ __forceinline__ void norm_token(const Linear& op, int token, Real* normed, float* scales) {
  const Floats gamma = first_gamma(op.norm, op.width);
  pdl_wait();
  const int64_t first = int64_t(token) * op.width;
  const RowNorm row(static_cast<const float*>(op.x) + first, op.width, op.norm, gamma);
  for (int column = 8 * threadIdx.x; column < op.width; column += 8 * blockDim.x) {
    store(normed + first + column, narrowed(row.eight(column)));
  }
  if (scales && threadIdx.x == 0) scales[token] = row.scale;
}

__global__ void norm_kernel(Linear op, Real* normed) {
  pdl_launch_dependents();
  norm_token(op, blockIdx.x, normed, nullptr);
}

// A token's inputs from `column` on; zeros for token -1. With Normed they are x * gamma / `factor`. The whole row's
// norm is not known yet, and x may be too large for Real, so the tile's own root mean square stands in for it.
template <bool Normed>
__device__ __forceinline__ Sixteen read_inputs(const Linear& op, int token, int column, float& factor) {
  const int64_t first = int64_t(token) * op.width + column;
  const bool present[2] = {token >= 0 && column < op.width, token >= 0 && column + 8 < op.width};
  Sixteen inputs;
  if constexpr (Normed) {
    Floats x[2] = {}, gamma[2] = {};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (!present[half]) continue;
      x[half] = load<Floats>(static_cast<const float*>(op.x) + first + 8 * half);
      gamma[half] = load<Floats>(op.norm.weight + column + 8 * half);
    }
    float squares = 0;
#pragma unroll
    for (int i = 0; i < 16; ++i) squares += x[i / 8].at[i % 8] * x[i / 8].at[i % 8];
    const float mean = warp_sum<4>(squares) / kColumnTile + 1e-20f, inverse = rsqrtf(mean);
    factor = mean * inverse;
#pragma unroll
    for (int i = 0; i < 16; ++i) x[i / 8].at[i % 8] *= inverse * gamma[i / 8].at[i % 8];
    inputs = {{narrowed(x[0]), narrowed(x[1])}};
  } else {
    factor = 1;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      inputs.half[half] =
          present[half] ? load<Eight>(static_cast<const Real*>(op.x) + first + 8 * half) : narrowed(Floats{});
    }
  }
  return inputs;
}

// A block has one group, kLoraRanks rows of A, and one split. With Normed, a block for each token comes first.
template <bool Normed>
__global__ void __launch_bounds__(kShrinkThreads) shrink_kernel(Linear op, Shrunk shrunk, Real* normed) {
  __shared__ float of_warp[kShrinkWarps][kLoraTokens][kLoraRanks];
  pdl_launch_dependents();
  if (Normed && blockIdx.x < op.tokens) return norm_token(op, blockIdx.x, normed, shrunk.scales);
  const int index = blockIdx.x - (Normed ? op.tokens : 0), chunks = op.lora.segments * op.lora.rank / kLoraRanks;
  const int split = index % shrunk.splits, chunk = index / shrunk.splits % chunks;
  const int number = index / shrunk.splits / chunks;
  const int warp = threadIdx.x / 32, g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  const LoraGroup& group = op.lora.groups[number];
  const int slot = group.slot, tokens[2] = {group.tokens[g], group.tokens[g + 8]};
  if (slot < 0) {
    if (index == 0) pdl_wait();
    return;
  }

  const LoraBlock block(op, slot);
  const Real* const a = reinterpret_cast<const Real*>(block.a) + int64_t(chunk * kLoraRanks + g) * block.columns;
  Sixteen weights[2];  // of ranks g and g + 8
  const auto read_weights = [&](int tile) {
    if (tile >= block.columns) return;
#pragma unroll
    for (int n = 0; n < 2; ++n) weights[n] = load<Sixteen>(a + 8 * n * block.columns + tile + 16 * t);
  };
  const int first = split * kStepColumns + warp * kColumnTile, stride = shrunk.splits * kStepColumns;
  read_weights(first);
  pdl_wait();

  float sums[2][4] = {};
#pragma unroll 1
  for (int tile = first; tile < block.columns; tile += stride) {
    float factors[2];
    const Sixteen upper = read_inputs<Normed>(op, tokens[0], tile + 16 * t, factors[0]);
    const Sixteen lower = read_inputs<Normed>(op, tokens[1], tile + 16 * t, factors[1]);
    float products[2][4] = {};
#pragma unroll
    for (int i = 0; i < 8; i += 2) {
      const Pair x[4] = {upper.pair(i), lower.pair(i), upper.pair(i + 1), lower.pair(i + 1)};
#pragma unroll
      for (int n = 0; n < 2; ++n) mma(products[n], x, weights[n].pair(i), weights[n].pair(i + 1));
    }
    read_weights(tile + stride);
#pragma unroll
    for (int i = 0; i < 8; ++i) sums[i / 4][i % 4] += products[i / 4][i % 4] * factors[i % 4 / 2];
  }

#pragma unroll
  for (int i = 0; i < 8; ++i) of_warp[warp][g + i % 4 / 2 * 8][i / 4 * 8 + 2 * t + i % 2] = sums[i / 4][i % 4];
  __syncthreads();
  if (threadIdx.x >= kLoraTokens * kLoraRanks) return;
  const int place = threadIdx.x / kLoraRanks, rank = threadIdx.x % kLoraRanks;
  float total = 0;
#pragma unroll
  for (int i = 0; i < kShrinkWarps; ++i) total += of_warp[i][place][rank];
  const int64_t row = int64_t(number * shrunk.splits + split) * kLoraTokens + place;
  shrunk.sums[row * block.ranks + chunk * kLoraRanks + rank] = total;
}

// Of a token's row in the expand kernel's shared memory. An odd number of chunks keeps the rows in different banks.
__host__ __device__ constexpr int padded_ranks(int ranks) { return ranks | kLoraRanks; }

// The block adds up a group's splits, into [kLoraTokens][padded_ranks].
__device__ __forceinline__ void add_splits(const Shrunk& shrunk, const LoraGroup& group, int ranks, Real* into) {
  const int split_floats = kLoraTokens * ranks;
  const float* const sums = shrunk.sums + int64_t(blockIdx.x) * shrunk.splits * split_floats;
#pragma unroll 1
  for (int at = 4 * threadIdx.x; at < split_floats; at += 4 * kExpandThreads) {
    const int place = at / ranks, token = group.tokens[place];
    float4 parts[kMaxSplits];
#pragma unroll
    for (int i = 0; i < kMaxSplits; ++i) {
      parts[i] = i < shrunk.splits && token >= 0 ? load<float4>(sums + i * split_floats + at) : float4{};
    }
    const float scale = shrunk.scales && token >= 0 ? shrunk.scales[token] : 1.f;
    float4 sum{};
#pragma unroll
    for (int i = 0; i < kMaxSplits; ++i) {
      sum = {sum.x + parts[i].x, sum.y + parts[i].y, sum.z + parts[i].z, sum.w + parts[i].w};
    }
    *reinterpret_cast<Four*>(into + place * padded_ranks(ranks) + at % ranks) = {
        {pair_of(sum.x * scale, sum.y * scale), pair_of(sum.z * scale, sum.w * scale)}};
  }
}

// A block has group blockIdx.x. Each warp has WarpTiles tiles of kLoraRows rows, the N of an MMA. Blocks beyond the
// last row only prefetch.
template <int WarpTiles>
__global__ void __launch_bounds__(kExpandThreads, sizeof(Real) == 2 ? 2 : 1)
    expand_kernel(Linear op, Shrunk shrunk, int next_lines, Real* out) {
  constexpr int kExpandRows = kExpandWarps * WarpTiles * kLoraRows;
  extern __shared__ uint4 shared[];
  pdl_launch_dependents();
  const int warp = threadIdx.x / 32, g = threadIdx.x % 32 / 4, t = threadIdx.x % 4, rows = op.weight.rows;
  const LoraGroup& group = op.lora.groups[blockIdx.x];
  const int slot = group.slot, tokens[2] = {group.tokens[g], group.tokens[g + 8]};
  if (group.tokens[0] < 0) return;  // never the first group, whose blocks wait
  const int first_row = blockIdx.y * kExpandRows + warp * WarpTiles * kLoraRows;
  const int tiles = min(WarpTiles, (rows - first_row) / kLoraRows);  // may be negative

  float sums[WarpTiles][4];
  const auto clear_sums = [&] {
#pragma unroll
    for (int i = 0; i < 4 * WarpTiles; ++i) sums[i / 4][i % 4] = 0;
  };
  if (slot < 0) {
    pdl_wait();
    clear_sums();
  } else {
    const LoraBlock block(op, slot);
    const Four* const b = reinterpret_cast<const Four*>(block.b) + (first_row + g) * (kLoraRanks / 4) + t;
    Four weights[WarpTiles];
    const auto read_weights = [&](int chunk) {
#pragma unroll
      for (int i = 0; i < WarpTiles; ++i) {
        weights[i] = i < tiles ? b[(chunk * rows + i * kLoraRows) * (kLoraRanks / 4)] : Four{};
      }
    };
    read_weights(0);
    const unsigned* const listed = reinterpret_cast<const unsigned*>(block.segment + first_row / kLoraRows);
    unsigned segments[WarpTiles / 4];  // a byte for each tile
#pragma unroll
    for (int i = 0; i < WarpTiles / 4; ++i) segments[i] = tiles > 0 ? listed[i] : 0;
    const int piece = ceil_div(next_lines, gridDim.y * kExpandWarps), line = (blockIdx.y * kExpandWarps + warp) * piece;
    if (threadIdx.x % 32 == 0 && line < next_lines) {
      tma_prefetch(block.end + int64_t(line) * kLoraLine, min(piece, next_lines - line) * kLoraLine);
    }
    if (blockIdx.y * kExpandRows >= rows) return;
    pdl_wait();

    Real* const shrunk_inputs = reinterpret_cast<Real*>(shared);
    add_splits(shrunk, group, block.ranks, shrunk_inputs);
    __syncthreads();
    clear_sums();
    const Real* const own = shrunk_inputs + g * padded_ranks(block.ranks) + 4 * t;
#pragma unroll 1
    for (int chunk = 0; chunk < op.lora.rank / kLoraRanks; ++chunk) {
      if (chunk) read_weights(chunk);
#pragma unroll
      for (int i = 0; i < WarpTiles; ++i) {
        const Real* const from = own + (segments[i / 4] >> i % 4 * 8 & 255) * op.lora.rank + chunk * kLoraRanks;
        const Four upper = *reinterpret_cast<const Four*>(from);
        const Four lower = *reinterpret_cast<const Four*>(from + 8 * padded_ranks(block.ranks));
        const Pair x[4] = {upper.pair[0], lower.pair[0], upper.pair[1], lower.pair[1]};
        mma(sums[i], x, weights[i].pair[0], weights[i].pair[1]);
      }
    }
  }

#pragma unroll
  for (int half = 0; half < 2; ++half) {
    if (tokens[half] < 0) continue;
    Pair* const to = reinterpret_cast<Pair*>(out + int64_t(tokens[half]) * rows + first_row) + t;
#pragma unroll
    for (int i = 0; i < WarpTiles; ++i) {
      if (i < tiles) to[i * kLoraRows / 2] = pair_of(sums[i][2 * half], sums[i][2 * half + 1]);
    }
  }
}

}  // namespace

Linear with_lora_term(const Linear& op, Scratch& scratch) {
  const int groups = op.lora.group_count, ranks = op.lora.segments * op.lora.rank;
  const int unsplit_blocks = groups * ranks / kLoraRanks;
  const int most_splits = std::min<int>(kMaxSplits, ceil_div(op.width, kStepColumns));
  const bool few = op.tokens <= kFewTokens, fuses_norm = few && op.norm.weight && !op.norm.bias;

  Shrunk shrunk{nullptr, nullptr, std::clamp(kMaxSplitBlocks / unsplit_blocks, 1, most_splits)};
  shrunk.sums = scratch.take<float>(int64_t(groups) * shrunk.splits * kLoraTokens * ranks);
  if (fuses_norm) shrunk.scales = scratch.take<float>(op.tokens);
  Real* const term = scratch.take<Real>(int64_t(op.tokens) * op.weight.rows);
  Real* const normed = op.norm.weight ? scratch.take<Real>(int64_t(op.tokens) * op.width) : nullptr;
  Linear rest = op;
  if (normed) rest.x = normed, rest.norm = {};

  if (fuses_norm) {
    launch<shrink_kernel<true>>(op.tokens + unsplit_blocks * shrunk.splits, kShrinkThreads, 0, op, shrunk, normed);
  } else {
    if (normed) launch<norm_kernel>(op.tokens, kShrinkThreads / 2, 0, op, normed);
    launch<shrink_kernel<false>>(unsplit_blocks * shrunk.splits, kShrinkThreads, 0, rest, shrunk, normed);
  }
  constexpr int kRankBytes = kLoraTokens * sizeof(Real);
  constexpr int kMaxShared = std::min(padded_ranks(kMaxLoraSegments * kMaxLoraRank) * kRankBytes, kMaxSharedPerBlock);
  const int warp_tiles = ceil_div(op.weight.rows, kExpandWarps * kLoraRows), bytes = padded_ranks(ranks) * kRankBytes;
  if (few) {  // smaller blocks end sooner
    const dim3 grid(groups, std::max<int>(ceil_div(warp_tiles, 8), kPrefetchBlocks));
    launch<expand_kernel<8>, kMaxShared>(grid, kExpandThreads, bytes, op, shrunk, op.lora.next_lines, term);
  } else {
    launch<expand_kernel<16>, kMaxShared>(dim3(groups, ceil_div(warp_tiles, 16)), kExpandThreads, bytes, op, shrunk, 0,
                                          term);
  }
  rest.added = term, rest.lora = {};
  return rest;
}

}  // namespace llmc
