// What the parts of linear() share. Tokens are multiplied a tile at a time, and a tile's inputs are laid out as
// [blocks of 64 columns][tokens], in the order that the product reads them.
#pragma once

#include "layout.h"
#include "simd.h"

namespace llmc {

// One token's 64 columns, for an unquantized matrix.
struct FloatBlock {
  float values[kColumnTile];
};

// One token's 64 columns, for a quantized matrix. A group adds to the dot product
//   weight's scale * (scale * codes . weight's codes + offset)
// where `offset` is -scale * the sum of the codes * the weights' zero. If the matrix has zeros, that last factor is left
// for the kernel to supply.
struct Int8Block {
  int8_t codes[kColumnTile];
  float scale[kBlockGroups];
  float offset[kBlockGroups];
};

// Norms, permutes and, for a quantized matrix, rounds one token. Its blocks go to out[0], out[stride] and so on.
void prepare_input(const Linear& op, int token, void* out, int stride);

constexpr int kPrefetchBytes = 8192;  // how far a single pass over the weights fetches ahead

// One strip times one tile.
struct GemmTile {
  const char* strip;
  const void* inputs;
  int blocks, tokens;
  int pass, passes;         // the strip meets `passes` tiles in a row
  const char* weights_end;  // of the strips that this thread expects to take; fetching beyond it would waste bandwidth
  float (*sums)[kStripRows];  // [tokens]
};

constexpr int kMaxTileTokens = 32;

struct Multiplier {
  int tile_tokens;
  void (*multiply)(const GemmTile&);  // a token gets the same bits in a tile of any size
};

Multiplier float_multiplier();
Multiplier int8_multiplier(int bits, bool zeros);

}  // namespace llmc
