// W8A8: linear() with 8-bit activations, on Hopper's INT8 tensor cores.
//
// Those need one scale for a token's whole input, and one for a whole row of weights. An outlier would then leave the
// other values few levels. So both sides are first rotated by the same randomized Hadamard transform, as in QuaRot,
// which spreads each outlier over kRotatedColumns values and leaves the products as they were. Rotated weights no
// longer have 4-bit codes, so the matrix has an INT8 copy, which is made at load.
#pragma once

#include "linear.cuh"

namespace llmc {

constexpr int kInt8TileBytes = 128;  // a row's columns in one stage of the GEMM

// Rotated and rounded rows: a matrix's, or the inputs of a step's tokens. The codes are
// [column tiles, rows, kInt8TileBytes] with the 128-byte swizzle, so any rows from a multiple of 8 are an operand of
// WGMMA. A scale for each row follows them.
struct Int8Rows {
  char* codes;
  int rows, column_tiles;

  Int8Rows(const char* data, int rows, int columns)
      : codes(const_cast<char*>(data)), rows(rows), column_tiles(round_up(columns, kRotatedColumns) / kInt8TileBytes) {}

  static int64_t bytes(int rows, int columns) { return rows * (round_up(columns, kRotatedColumns) + sizeof(float)); }

  __device__ __forceinline__ char* at(int column_tile, int row) const {
    return codes + (int64_t(column_tile) * rows + row) * kInt8TileBytes;
  }
  __device__ __forceinline__ float* scales() const { return reinterpret_cast<float*>(at(column_tiles, 0)); }
};

// Norms, permutes, rotates and rounds the inputs.
Int8Rows quantize_inputs(const Linear& op, Scratch& scratch);

}  // namespace llmc
