// How a packed matrix lies in memory; the same for every instruction set.
//
// A strip of 32 rows is a run of blocks of 64 columns, so a GEMM reads it from front to back. A block is
//   unquantized  Stored [64 columns][32 rows]
//   4 bits       uint8 [8 quads][32 rows][4 columns], the first group in the low nibbles and the second in the high
//   8 bits       uint8 [2 groups][8 quads][32 rows][4 columns]
// and after the codes come the scales, Stored [2 groups][32 rows], and then any zeros, like the scales.
// A 32-bit lane thus holds four columns of one row, and no sum ever crosses lanes.
#pragma once

#include "backend.h"

namespace llmc {

constexpr int kQuad = 4;
constexpr int kGroupQuads = kGroup / kQuad;
constexpr int kBlockGroups = kColumnTile / kGroup;
constexpr int kQuadBytes = kStripRows * kQuad;

// Byte offsets within a block.
struct BlockLayout {
  int bits;
  bool zeros;

  constexpr int value(int row, int column) const { return (column * kStripRows + row) * kStoredBytes; }
  constexpr int codes(int row, int group, int quad) const {
    return ((bits == 8 ? group * kGroupQuads : 0) + quad) * kQuadBytes + row * kQuad;
  }
  constexpr int scale(int row, int group) const {
    return kStripRows * kColumnTile * bits / 8 + (group * kStripRows + row) * kStoredBytes;
  }
  constexpr int zero(int row, int group) const { return scale(row, kBlockGroups + group); }
  constexpr int bytes() const { return int(Matrix{nullptr, kStripRows, kColumnTile, bits, zeros}.strip_bytes()); }
};

}  // namespace llmc
