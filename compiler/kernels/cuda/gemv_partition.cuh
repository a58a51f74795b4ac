// How the products for a few tokens share a matrix out among blocks, and which matrix comes next.
#pragma once

#include <algorithm>
#include <unordered_map>

#include "matrix.cuh"

namespace llmc {

// Each block has a run of units, a unit being one band or two.
struct Shares {
  const char* data;
  int unit_bytes, blocks, units_each, larger_blocks;  // the first blocks have a unit more

  static Shares of(const Matrix& matrix, int unit_bands, int most_blocks) {
    const int units = matrix.rows / (unit_bands * kBandRows), blocks = std::min(most_blocks, units);
    return {matrix.data, int(matrix.strip_bytes() / 2 * unit_bands), blocks, units / blocks, units % blocks};
  }

  __device__ __forceinline__ int first_unit(int block) const { return block * units_each + min(block, larger_blocks); }

  // A warp asks L2 for its piece of the start of this block's share. Done for the next matrix, that keeps the memory
  // busy while one kernel hands over to the next, and during attention.
  __device__ __forceinline__ void prefetch(int piece, int piece_bytes) const {
    const int bytes = min(piece_bytes, (units_each + (blockIdx.x < larger_blocks)) * unit_bytes - piece * piece_bytes);
    if (blockIdx.x >= blocks || bytes <= 0 || threadIdx.x % 32) return;
    prefetch_range(data + int64_t(first_unit(blockIdx.x)) * unit_bytes + piece * piece_bytes, bytes);
  }
};

// Those of the matrix that came after this one the last time. A wrong guess costs only bandwidth.
inline Shares successor(const Shares& shares) {
  static std::unordered_map<const char*, Shares> successors;
  static Shares* latest = nullptr;
  if (latest) *latest = shares;
  latest = &successors[shares.data];
  return *latest;
}

}  // namespace llmc
