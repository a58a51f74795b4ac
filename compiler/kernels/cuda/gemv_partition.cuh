// How the GEMV kernels partition a matrix's rows among blocks, and prefetch the next matrix.
#pragma once

#include <algorithm>
#include <unordered_map>

#include "matrix.cuh"

namespace llmc {

// Each block has consecutive units, a unit being one band or two.
struct Partition {
  const char* data;
  int unit_bytes, blocks, units_each, larger_blocks;  // the first blocks have a unit more

  static Partition of(const Matrix& matrix, int unit_bands, int max_blocks) {
    const int units = matrix.rows / (unit_bands * kBandRows), blocks = std::min(max_blocks, units);
    return {matrix.data, int(matrix.strip_bytes() / 2 * unit_bands), blocks, units / blocks, units % blocks};
  }

  __device__ __forceinline__ int first_unit(int block) const { return block * units_each + min(block, larger_blocks); }

  // A warp prefetches its piece of the start of this block's rows into L2. Done for the next matrix, that keeps DRAM
  // busy between kernels, and during attention. Callers prefetch little, since more gains little: on Hopper, prefetched
  // data is read at about 4 TB/s, against 5.5 or more for data that a load has brought into L2.
  __device__ __forceinline__ void prefetch(int piece, int piece_bytes) const {
    const int bytes = min(piece_bytes, (units_each + (blockIdx.x < larger_blocks)) * unit_bytes - piece * piece_bytes);
    if (blockIdx.x >= blocks || bytes <= 0 || threadIdx.x % 32) return;
    tma_prefetch(data + int64_t(first_unit(blockIdx.x)) * unit_bytes + piece * piece_bytes, bytes);
  }
};

// The partition of the matrix that followed this one last time. A wrong prediction costs only bandwidth.
inline Partition next_partition(const Partition& partition) {
  static std::unordered_map<const char*, Partition> successors;
  static Partition* latest = nullptr;
  if (latest) *latest = partition;
  latest = &successors[partition.data];
  return *latest;
}

}  // namespace llmc
