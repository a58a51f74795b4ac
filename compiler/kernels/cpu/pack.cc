// Turns the stored format into the layout of layout.h.
#include <cstring>

#include "layout.h"
#include "pool.h"
#include "simd.h"

namespace llmc {
namespace {

// Moves four nibbles into the low halves of four bytes.
uint32_t spread_nibbles(const char* from) {
  uint16_t nibbles;
  memcpy(&nibbles, from, sizeof nibbles);
  const uint32_t pairs = (nibbles | uint32_t(nibbles) << 8) & 0x00ff00ff;
  return (pairs | pairs << 4) & 0x0f0f0f0f;
}

// One row's 64 codes, of any width.
void pack_planes(BlockLayout layout, const char* from, char* block, int row) {
  char stream[kColumnTile] = {};  // with room to read a whole word at the last quad
  memcpy(stream, from, kColumnTile * layout.bits / 8);
  uint32_t quads[kBlockQuads];  // a code to a byte
  for (int quad = 0; quad < kBlockQuads; ++quad) {
    const int bits = layout.bits, first_bit = quad * kQuad * bits;
    const uint32_t four = load<uint32_t>(stream + first_bit / 8) >> first_bit % 8, one = (1 << bits) - 1;
    quads[quad] = 0;
    LLMC_UNROLL for (int i = 0; i < kQuad; ++i) quads[quad] |= (four >> i * bits & one) << 8 * i;
  }
  const auto write = [&](Plane plane, int first_bit) {
    for (int slice = 0; slice < 2 * plane.bits; ++slice) {
      uint32_t word = 0;
      for (int quad = slice, shift = 0; quad < kBlockQuads; quad += 2 * plane.bits, shift += plane.bits) {
        word |= (quads[quad] >> first_bit & plane.mask()) << shift;
      }
      store(block + plane.start + slice * kQuadBytes + row * kQuad, word);
    }
  };
  write(layout.low(), 0), write(layout.high(), layout.low().bits);
}

// One row's 64 columns.
void pack_values(BlockLayout layout, const char* from, char* block, int row) {
  if (layout.bits == 0) {
    for (int column = 0; column < kColumnTile; ++column) {
      memcpy(block + layout.value(row, column), from + column * kStoredBytes, kStoredBytes);
    }
  } else if (layout.coding == kFp8) {
    for (int column = 0; column < kColumnTile; ++column) block[layout.value(row, column)] = from[column];
  } else if (layout.bits == 8) {
    for (int quad = 0; quad < kBlockQuads; ++quad) {
      memcpy(block + Plane{0, 8}.offset(row, quad), from + quad * kQuad, kQuad);
    }
  } else if (layout.bits == 4) {
    for (int quad = 0; quad < kGroupQuads; ++quad) {
      const uint32_t both = spread_nibbles(from + quad * 2) | spread_nibbles(from + kGroup / 2 + quad * 2) << 4;
      memcpy(block + Plane{0, 4}.offset(row, quad), &both, kQuad);
    }
  } else {
    pack_planes(layout, from, block, row);
  }
}

}  // namespace

void pack(const Matrix& into, const void* values, const void* scales, const void* zeros) {
  if (bool(into.bits) != bool(scales)) throw std::runtime_error("a matrix has scales exactly if it is quantized");
  const BlockLayout layout = BlockLayout::of(into);
  const int blocks = into.columns / kColumnTile, groups = layout.groups();
  const int value_bytes = into.bits ? kColumnTile * into.bits / 8 : kColumnTile * kStoredBytes;
  parallel_for(into.rows / kStripRows, [&](int strip) {
    for (int index = 0; index < blocks; ++index) {
      char* block = into.data + (int64_t(strip) * blocks + index) * layout.bytes();
      for (int row = 0; row < kStripRows; ++row) {
        const int64_t source = (int64_t(strip) * kStripRows + row) * blocks + index;
        pack_values(layout, static_cast<const char*>(values) + source * value_bytes, block, row);
        for (int group = 0; scales && group < groups; ++group) {
          const int64_t offset = (source * groups + group) * kStoredBytes;
          memcpy(block + layout.scale(row, group), static_cast<const char*>(scales) + offset, kStoredBytes);
          if (zeros) memcpy(block + layout.zero(row, group), static_cast<const char*>(zeros) + offset, kStoredBytes);
        }
      }
    }
  });
}

}  // namespace llmc
