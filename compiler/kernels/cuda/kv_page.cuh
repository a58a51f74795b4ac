// The layout of one KV head's share of a page: its keys, and then its values.
//
// Each is a swizzled K-major B operand of WGMMA already, so TMA copies a page into shared memory as it is:
//   keys    [2 halves of the page][dim / 32][8 tokens][32 dims], with the 64-byte swizzle
//   values  [dims][16 tokens], with the 32-byte swizzle
// mma()'s B fragments can also be loaded from it directly, in whole lines and without bank conflicts.
//
// A latent cache has only the keys, and the kernels read them transposed for values. An FP8 cache has the same order
// of elements, so widening each in turn gives the operands.
#pragma once

#include "backend.h"

namespace llmc {

// In elements. Eight dims from a multiple of 8 lie together. `token` may run on through consecutive pages' keys.
LLMC_INLINE constexpr unsigned key_offset(unsigned cached_dim, unsigned token, unsigned dim) {
  return token / 8 * 8 * cached_dim + dim / 32 * 256 + token % 8 * 32 + (dim % 32 ^ token % 8 / 2 * 8);
}

// In elements. Eight tokens from a multiple of 8 lie together.
LLMC_INLINE constexpr unsigned value_offset(unsigned cached_dim, unsigned token, unsigned dim) {
  return (cached_dim + dim) * kPageTokens + (token ^ dim % 8 / 4 * 8);
}

}  // namespace llmc
