// What the experts' kernels share. A pair is one of a token's choices, and has the index token * top_k + slot.
#pragma once

#include "gemv_partition.cuh"
#include "linear.cuh"
#include "router.cuh"

namespace llmc {

// For a token or two, in two launches. It needs the inputs of both matrices to fit in shared memory.
bool experts_fused_supports(const Experts& op);
void experts_fused(const Experts& op, Scratch scratch);

// Which pairs chose each expert, in no particular order.
struct Assignment {
  int* counts;  // [kMaxExperts]
  int* pairs;   // [experts, tokens]
  int experts, tokens;

  // Those of experts 4i to 4i + 3.
  __device__ __forceinline__ int4 four_counts(int i) const { return __ldcg(reinterpret_cast<const int4*>(counts) + i); }
};

// Some of one expert's pairs.
struct PairTile {
  int expert = 0, count = 0;  // none if the routing made fewer tiles
  const int* pairs = nullptr;

  static __device__ __forceinline__ int tiles_in(int4 counts, unsigned size) {
    const auto tiles = [&](unsigned count) { return (count + size - 1) / size; };
    return tiles(counts.x) + tiles(counts.y) + tiles(counts.z) + tiles(counts.w);
  }

  // Tiles of up to `size` pairs are counted through all experts. The whole warp searches, 128 experts at a time.
  template <class FourCounts>
  __device__ __forceinline__ PairTile(const Assignment& assignment, int tile, unsigned size, FourCounts four_counts) {
#pragma unroll 1
    for (int first = 0; first < assignment.experts; first += 128) {
      const int4 four = four_counts(first / 4 + threadIdx.x % 32);
      const int own_tiles = tiles_in(four, size), end_tile = warp_prefix_sum(own_tiles);
      if (const unsigned reached = __ballot_sync(~0u, tile < end_tile)) {
        const int counts[4] = {four.x, four.y, four.z, four.w};
        int own = 0, own_count = counts[0], skipped = (tile - end_tile + own_tiles) * size;  // pairs before the tile
#pragma unroll
        for (int i = 1; i < 4; ++i) {
          if (skipped >= own_count) skipped -= (own_count + size - 1) / size * size, own_count = counts[i], own = i;
        }
        const int owner = __ffs(reached) - 1;
        expert = first + 4 * owner + __shfl_sync(~0u, own, owner);
        count = min(int(size), __shfl_sync(~0u, own_count - skipped, owner));
        pairs = assignment.pairs + expert * assignment.tokens + __shfl_sync(~0u, skipped, owner);
        return;
      }
      tile -= __shfl_sync(~0u, end_tile, 31);
    }
  }
};

// For every pair, out[pair] = scale * activation(x[pair / pairs_per_input] * weight[its expert]^T + bias)
struct GroupedGemm {
  Assignment assignment;
  int pairs;
  // The first of the two calls pdl_wait_then_launch(). So the second knows the routing, and fetches weights, early.
  bool first;
  Matrix weight;
  const float* bias;
  const Real* x;  // [any, weight.columns]
  int pairs_per_input;
  int width;  // of `x` without its padding; a multiple of 16
  Real* out;
  int columns;  // of `out`, in whole tiles
  float scale = 1;
  Activation activation = kIdentity;
  bool gated = false;
  float limit = 0;
};
// Its inputs and outputs are rows, and it leaves their padding alone.
void grouped_gemv(const GroupedGemm& gemm);
// Its inputs, and the first GEMM's outputs, are in kGemmOrder and padded with zeros.
void grouped_gemm(const GroupedGemm& gemm);

// What prepare_input() needs to know of the first matrix's input.
inline Linear input_of(const Experts& op) {
  Linear input{};
  input.x = op.x, input.tokens = op.tokens, input.width = op.width;
  input.norm = op.norm, input.permutation = op.permutation, input.weight = op.up;
  return input;
}

// The matrix that follows the experts, for the last of their kernels to prefetch. Nothing prefetches the experts, since
// nobody knows in time which are needed.
inline Partition partition_after(const Experts& op) { return next_partition({op.down.data}); }

// Turns N sums into outputs, in place. `op` is Experts or GroupedGemm. If gated, `values` are the gate's.
template <int N, class Op>
__device__ __forceinline__ void activate_expert(const Op& op, float* values, const float* others) {
  if (op.limit) {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const float gate = values[i] > op.limit ? op.limit : values[i];  // unlike fminf, this keeps a NaN
      values[i] = gate * sigmoid(1.702f * gate) * (fmaxf(-op.limit, fminf(others[i], op.limit)) + 1);
    }
    return;
  }
  activate<N>(op.activation, values);
#pragma unroll
  for (int i = 0; i < N; ++i) values[i] *= op.gated ? others[i] : 1;
}

// What a token's `shared` is multiplied by.
__device__ __forceinline__ float shared_weight(const Experts& op, int token) {
  return op.router.shared_gated ? sigmoid(shared_logit(op.router, token)) : 1;
}

}  // namespace llmc
