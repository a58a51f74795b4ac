// What linear() and experts() share. Tokens are multiplied a tile at a time, and a tile's inputs are laid out as
// [blocks of 64 columns][tokens], in the order that the product reads them.
#pragma once

#include "layout.h"
#include "prefetch.h"

namespace llmc {

constexpr int kMaxWidth = 1 << 18;      // a normed row lives on the stack
constexpr int kPanelBytes = 256 << 10;  // of inputs, which stay in the second-level cache while the strips pass
constexpr int kMinPanelTokens = 64;     // or the weights would be read too often
constexpr int kSerialColumns = 4096;    // so few inputs are prepared faster than they are handed out

// `count` things in `parts` runs whose lengths differ by at most one.
struct Split {
  int parts, length, longer;  // the first `longer` runs have one more than `length`

  Split(int count, int most) : parts(ceil_div(count, most)), length(count / parts), longer(count % parts) {}
  int start(int part) const { return part * length + smaller(part, longer); }
  int size(int part) const { return length + (part < longer); }
  int part_of(int index) const { return index < start(longer) ? index / (length + 1) : (index - longer) / length; }
};

// One token's 64 columns, for an unquantized or FP8 matrix.
struct FloatBlock {
  float values[kColumnTile];
};

// One token's 64 columns, for any other matrix. A group adds to the dot product
//   weight's scale * (scale * codes . weight's codes + offset)
// where `offset` is -scale * the sum of the codes * the weights' zero. If the matrix has zeros, that last factor is
// left for the kernel to supply.
template <int kGroupSize>
struct Int8Block {
  int8_t codes[kColumnTile];
  float scale[kColumnTile / kGroupSize];
  float offset[kColumnTile / kGroupSize];
};

// An E2M1 weight w is multiplied as the unsigned code 2w + kFp4Zero, and the inputs' scales are halved to match. An NL4
// weight is multiplied as w + kNl4Zero.
constexpr int kFp4Zero = 12, kNl4Zero = 128;

static inline bool takes_int8(const Matrix& weight) { return weight.bits && weight.coding != kFp8; }

static inline int input_block_bytes(const Matrix& weight) {
  if (!takes_int8(weight)) return sizeof(FloatBlock);
  return weight.group == kGroup ? sizeof(Int8Block<kGroup>) : sizeof(Int8Block<kGroup / 2>);
}

// Permutes and, if the matrix takes int8, rounds one token. Its blocks go to out[0], out[stride] and so on.
void encode_input(const float* row, int width, const int32_t* permutation, const Matrix& weight, void* out, int stride);
void encode_group(const float* x, const Matrix& weight, int group, void* block);  // 32 inputs, as one half of a block

// One strip times one tile.
struct GemmTile {
  const char* strip;
  const void* inputs;
  int blocks, tokens;
  int pass, passes;  // the strip meets `passes` tiles in a row
  Itinerary itinerary;
  uint32_t position;          // of the strip on the itinerary, in blocks
  float (*sums)[kStripRows];  // [tokens]
};

constexpr int kMaxTileTokens = 32;

struct Multiplier {
  int tile_tokens;
  void (*multiply)(const GemmTile&);  // a token gets the same bits in a tile of any size
};

// How many tokens, and how many vectors of rows, the registers hold sums for when the inputs are floats.
#if defined(LLMC_AVX512)
constexpr int kFloatTileTokens = 12;
constexpr int float_tile_vectors(int) { return 2; }
#else
constexpr int kFloatTileTokens = kLanes == 8 ? 6 : 5;
constexpr int float_tile_vectors(int tokens) { return tokens == 1 ? kStripRows / kLanes : tokens == 2 ? 4 : 2; }
#endif

Multiplier float_multiplier();
Multiplier fp8_multiplier(const Matrix& weight);
Multiplier int8_multiplier(const Matrix& weight);

static inline Multiplier multiplier_for(const Matrix& weight) {
  return takes_int8(weight) ? int8_multiplier(weight) : weight.bits ? fp8_multiplier(weight) : float_multiplier();
}

// The most tiles in a panel, whose tiles all meet one strip before any meets the next.
static inline int panel_tiles(int64_t token_bytes, const Multiplier& multiplier) {
  return larger<int>(kMinPanelTokens, kPanelBytes / token_bytes) / multiplier.tile_tokens;
}

}  // namespace llmc
