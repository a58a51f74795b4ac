// How a packed matrix lies in memory; the same for every instruction set.
//
// A strip of 32 rows is a run of blocks of 64 columns, so a GEMM reads it from front to back. A block is
//   unquantized  Stored [64 columns][32 rows]
//   FP8          uint8 [64 columns][32 rows]
//   other codes  for each plane of w bits, uint8 [2w][32 rows][4 columns]. Quad q of the 16 is in slice q % 2w, from
//                bit q / 2w * w of each byte on. So with 4 bits the first 32 columns are the low nibbles.
// and after the codes come the scales, Stored [groups][32 rows], and then any zeros, like the scales.
// A 32-bit lane thus holds four columns of one row, and no sum ever crosses lanes.
#pragma once

#include "backend.h"

namespace llmc {

constexpr int kQuad = 4;
constexpr int kBlockQuads = kColumnTile / kQuad;
constexpr int kGroupQuads = kGroup / kQuad;
constexpr int kBlockGroups = kColumnTile / kGroup;
constexpr int kQuadBytes = kStripRows * kQuad;

// Twice what the codes of kFp4 stand for.
#define LLMC_FP4_DOUBLES 0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12

// Some of the bits of each code in a block.
struct Plane {
  int start, bits;

  constexpr int offset(int row, int quad) const { return start + quad % (2 * bits) * kQuadBytes + row * kQuad; }
  constexpr int shift(int quad) const { return quad / (2 * bits) * bits; }
  constexpr uint32_t mask() const { return ((1u << bits) - 1) * 0x01010101u; }
};

// Byte offsets within a block.
struct BlockLayout {
  int bits = 0;
  bool zeros = false;
  Coding coding = kInteger;
  int group = kGroup;

  static constexpr BlockLayout of(const Matrix& m) { return {m.bits, m.zeros, m.coding, m.group}; }

  constexpr int groups() const { return kColumnTile / group; }
  constexpr int value(int row, int column) const { return (column * kStripRows + row) * (bits ? 1 : kStoredBytes); }
  constexpr Plane low() const { return {0, low_plane_bits(bits)}; }
  constexpr Plane high() const { return {2 * low().bits * kQuadBytes, bits - low().bits}; }
  constexpr int scale(int row, int index) const {
    return kStripRows * kColumnTile * bits / 8 + (index * kStripRows + row) * kStoredBytes;
  }
  constexpr int zero(int row, int index) const { return scale(row, groups() + index); }
  constexpr int bytes() const {
    return int(Matrix{nullptr, kStripRows, kColumnTile, bits, zeros, coding, group}.strip_bytes());
  }
};

}  // namespace llmc
