// Weights of 2 to 8 bits times int8 inputs. A group's sum is an exact integer; groups are added in float, left to
// right.
//
// A group of weights is unpacked into registers once, and all the tile's tokens pass it. The running totals stay in the
// first-level cache, where they cost loads and stores but none of the arithmetic that limits the speed.
#include <algorithm>

#include "linear.h"

namespace llmc {
namespace {

LLMC_ALWAYS Ints splat_quad(const int8_t* x, int quad) { return splat(load<int32_t>(x + quad * kQuad)); }

typedef uint8_t Table __attribute__((vector_size(16)));

// Turns each byte from a code of kFp4 or kNl4 into the unsigned one that kFp4Zero and kNl4Zero describe.
template <Coding kCoding>
LLMC_ALWAYS Words look_up(Words nibbles) {
  typedef int8_t Values __attribute__((vector_size(16)));
  const Table table =
      kCoding == kFp4 ? Table(Values{LLMC_FP4_DOUBLES}) + kFp4Zero : Table(Values{LLMC_NL4_VALUES}) + kNl4Zero;
#if defined(LLMC_AVX512)
  return Words(_mm512_shuffle_epi8(_mm512_broadcast_i32x4(__m128i(table)), __m512i(nibbles)));
#elif defined(LLMC_AVX2)
  return Words(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(__m128i(table)), __m256i(nibbles)));
#elif defined(__aarch64__)
  return Words(vqtbl1q_u8(uint8x16_t(table), uint8x16_t(nibbles)));
#else  // SSE2 has no byte shuffle
  if constexpr (kCoding == kFp4) {
    const Values index = Values(nibbles) & 7, negative = Values(nibbles) > 7;
    const Values size = index + ((index > 4) & (index - 4)) + ((index == 7) & 2);
    return Words((size ^ negative) - negative + kFp4Zero);
  }
  Table found = {};
  LLMC_UNROLL for (uint8_t code = 0; code < 16; ++code) found |= Table(Table(nibbles) == code) & table[code];
  return Words(found);
#endif
}

// Each instruction set has a dot_quads(), which multiplies the inputs of kQuads quads by kVectors * kLanes rows.
// weights(quad, vector) gives unsigned codes: a row to a lane, a column to a byte. Eight quads can be taken at once if
// they have at most kWidestCode bits, and half as many for each further bit.
#ifdef __AVX512VNNI__

constexpr int kWidestCode = 8;

template <int kQuads, int kVectors, class Weights>
LLMC_ALWAYS void dot_quads(const Weights& weights, const int8_t* x, Ints (&dots)[kVectors]) {
  LLMC_UNROLL for (int v = 0; v < kVectors; ++v) dots[v] = Ints{};
  LLMC_UNROLL for (int quad = 0; quad < kQuads; ++quad) {
    const Ints inputs = splat_quad(x, quad);
    // With the intrinsic, GCC copies each accumulator before and after.
    LLMC_UNROLL for (int v = 0; v < kVectors; ++v) {
      asm("vpdpbusd %2, %1, %0" : "+v"(dots[v]) : "v"(weights(quad, v)), "v"(inputs));
    }
  }
}

#elif defined(__AVX2__)

// Sums are kept in 16 bits, which hold 16 products of a nibble and an input, but not two of a byte and an input.
constexpr int kWidestCode = 4;

// Given intrinsics, GCC does all the products first and spills them, or copies each sum as it grows. `volatile`
// keeps any prefetches in weights() spread among the products.
template <int kQuads, int kVectors, class Weights>
LLMC_ALWAYS void dot_quads(const Weights& weights, const int8_t* x, Ints (&dots)[kVectors]) {
  LLMC_UNROLL for (int quad = 0; quad < kQuads; ++quad) {
    const Ints inputs = splat_quad(x, quad);
    LLMC_UNROLL for (int v = 0; v < kVectors; ++v) {
      Ints pairs;
      asm volatile("vpmaddubsw %2, %1, %0" : "=v"(pairs) : "v"(weights(quad, v)), "v"(inputs));
      if (quad) asm volatile("vpaddw %2, %1, %0" : "=v"(pairs) : "v"(pairs), "v"(dots[v]));
      dots[v] = pairs;
    }
  }
  LLMC_UNROLL for (int v = 0; v < kVectors; ++v) {
    asm("vpmaddwd %2, %1, %0" : "=v"(dots[v]) : "v"(dots[v]), "v"(splat(0x00010001)));
  }
}

#else

constexpr int kWidestCode = 4;  // as above

typedef int16_t Shorts __attribute__((vector_size(kLanes * 4)));
typedef uint16_t UnsignedShorts __attribute__((vector_size(kLanes * 4)));

template <int kQuads, int kVectors, class Weights>
LLMC_ALWAYS void dot_quads(const Weights& weights, const int8_t* x, Ints (&dots)[kVectors]) {
  Shorts sums[kVectors] = {};
  LLMC_UNROLL for (int quad = 0; quad < kQuads; ++quad) {
    const Shorts inputs = Shorts(splat_quad(x, quad)), even = Shorts(UnsignedShorts(inputs) << 8) >> 8,
                 odd = inputs >> 8;
    LLMC_UNROLL for (int v = 0; v < kVectors; ++v) {
      const Shorts codes = Shorts(weights(quad, v));
      sums[v] += (codes & 255) * even + (codes >> 8) * odd;
#ifdef __x86_64__
      asm("" : "+x"(sums[v]));  // or GCC does all the products first, and spills them
#endif
    }
  }
  LLMC_UNROLL for (int v = 0; v < kVectors; ++v) dots[v] = (Ints(Words(sums[v]) << 16) >> 16) + (Ints(sums[v]) >> 16);
}

#endif

template <class Group, int kVectors, class Weights>
LLMC_ALWAYS void dot_group(const Weights& weights, const int8_t* x, Ints (&dots)[kVectors]) {
  constexpr int kQuads = std::min(Group::kQuads, 8 >> std::max(0, Group::kCodeBits - kWidestCode));
  dot_quads<kQuads>(weights, x, dots);
  LLMC_UNROLL for (int first = kQuads; first < Group::kQuads; first += kQuads) {
    const auto later = [&](int quad, int v) __attribute__((always_inline)) { return weights(first + quad, v); };
    Ints rest[kVectors];
    dot_quads<kQuads>(later, x + first * kQuad, rest);
    LLMC_UNROLL for (int v = 0; v < kVectors; ++v) dots[v] += rest[v];
  }
}

// Some rows of one group in a block. Where dot_quads() takes no 8-bit code, that comes in two parts, its nibbles.
template <class Format>
struct Group {
  using Inputs = Int8Block<Format::kGroupSize>;
  static constexpr bool kZeros = Format::kZeros;
  static constexpr Coding kCoding = Format::kCoding;
  static constexpr BlockLayout kLayout{Format::kBits, kZeros, kCoding, Format::kGroupSize};
  static constexpr int kWholeBits = kCoding == kFp4 ? 5 : kCoding == kNl4 ? 8 : Format::kBits;
  static constexpr int kParts = kWholeBits == 8 && kWidestCode < 8 ? 2 : 1;
  static constexpr int kCodeBits = kWholeBits / kParts;
  static constexpr int kQuads = Format::kGroupSize / kQuad;
  static constexpr int kSteps = kLayout.groups() * kParts;  // in a block

  const char* block;
  int first_row, step;

  int index() const { return step / kParts; }
  const int8_t* inputs(const Inputs& input) const { return input.codes + index() * Format::kGroupSize; }
  Floats scales(int v) const { return load_stored(block + kLayout.scale(first_row + v * kLanes, index())); }
  Floats zeros(int v) const {
    return kZeros ? load_stored(block + kLayout.zero(first_row + v * kLanes, index())) : Floats{};
  }
  __attribute__((always_inline)) Words codes(int own_quad, int v) const {
    constexpr Plane kLow = kLayout.low(), kHigh = kLayout.high();
    const int row = first_row + v * kLanes, quad = index() * kQuads + own_quad;
    Words codes = load<Words>(block + kLow.offset(row, quad)) >> kLow.shift(quad) & kLow.mask();
    if constexpr (kHigh.bits > 0) {
      const Words high = load<Words>(block + kHigh.offset(row, quad));
      const int shift = kHigh.shift(quad) - kLow.bits;
      codes |= (shift < 0 ? high << -shift : high >> shift) & kHigh.mask() << kLow.bits;
    }
    if constexpr (kCoding != kInteger) codes = look_up<kCoding>(codes);
    return kParts == 2 ? codes >> step % 2 * 4 & 0x0f0f0f0f : codes;
  }

  // What is left to multiply by the weights' scales. Of two parts, the high one takes the offset.
  Floats term(Ints dot, const Inputs& input, Floats zeros) const {
    const Floats scale = splat(input.scale[index()]), sum = splat(input.offset[index()]);
    const Floats offset = kZeros ? sum * zeros : sum;
    if (kParts == 1) return fma(to_floats(dot), scale, offset);
    return step % 2 ? fma(to_floats(Ints(Words(dot) << 4)), scale, offset) : to_floats(dot) * scale;
  }
};

template <class Group>
void multiply_one(const GemmTile& tile) {
  using Inputs = typename Group::Inputs;
  constexpr int kVectors = kLanes == 16 ? 2 : 4, kRows = kVectors * kLanes, kBytes = Group::kLayout.bytes();
  constexpr int kLines = Prefetcher<kBytes>::kLines, kTurns = Group::kSteps * Group::kQuads;
  for (int first_row = 0; first_row < kStripRows; first_row += kRows) {
    Floats totals[kVectors] = {};
    const Inputs* input = static_cast<const Inputs*>(tile.inputs);
    uint32_t position = tile.position;
    for (const char *block = tile.strip, *end = block + tile.blocks * kBytes; block != end; block += kBytes, ++input) {
      Prefetcher<kBytes> ahead(block, position++, tile.itinerary);
      LLMC_UNROLL for (int step = 0; step < Group::kSteps; ++step) {
        const Group group{block, first_row, step};
        const auto codes = [&](int quad, int v) __attribute__((always_inline)) {
          const int turn = step * Group::kQuads + quad;
          if (v == 0) ahead.fetch(turn * kLines / kTurns, (turn + 1) * kLines / kTurns);
          return group.codes(quad, v);
        };
        Ints dots[kVectors];
        dot_group<Group>(codes, group.inputs(*input), dots);
        LLMC_UNROLL for (int v = 0; v < kVectors; ++v) {
          totals[v] = fma(group.term(dots[v], *input, group.zeros(v)), group.scales(v), totals[v]);
        }
        asm volatile("" ::: "memory");  // reading the codes again is cheaper than keeping them for the next step
      }
    }
    memcpy(tile.sums[0] + first_row, totals, sizeof totals);
  }
}

template <class Group>
void multiply(const GemmTile& tile) {
  using Inputs = typename Group::Inputs;
  if (tile.tokens == 1) return multiply_one<Group>(tile);
  constexpr int kVectors = kLanes == 16 ? 2 : kLanes == 8 ? 1 : 4, kRows = kVectors * kLanes;
  constexpr int kBytes = Group::kLayout.bytes(), kTurns = kStripRows / kRows * Group::kSteps;
  constexpr int kLines = round_up(ceil_div(Prefetcher<kBytes>::kLines, kTurns), Prefetcher<kBytes>::kStreams);
  uint32_t position = tile.position;
  const int tokens = tile.tokens;
  float (*const sums)[kStripRows] = tile.sums;
  memset(sums, 0, tokens * sizeof *sums);
  const Inputs* inputs = static_cast<const Inputs*>(tile.inputs);
  for (const char *block = tile.strip, *end = block + tile.blocks * kBytes; block != end;
       block += kBytes, inputs += tokens) {
    Prefetcher<kBytes> ahead(block, position++, tile.itinerary);
    for (int first_row = 0; first_row < kStripRows; first_row += kRows) {
      LLMC_UNROLL for (int step = 0; step < Group::kSteps; ++step) {
        ahead.fetch(0, kLines);
        const Group group{block, first_row, step};
        Words codes[Group::kQuads][kVectors];
        Floats scales[kVectors], zeros[kVectors];
        LLMC_UNROLL for (int v = 0; v < kVectors; ++v) {
          LLMC_UNROLL for (int quad = 0; quad < Group::kQuads; ++quad) codes[quad][v] = group.codes(quad, v);
          scales[v] = group.scales(v), zeros[v] = group.zeros(v);
        }
        const auto add_token = [&](const Inputs& input, float* totals) __attribute__((always_inline)) {
          Ints dots[kVectors];
          dot_group<Group>([&](int quad, int v) { return codes[quad][v]; }, group.inputs(input), dots);
          Floats terms[kVectors];
          LLMC_UNROLL for (int v = 0; v < kVectors; ++v) terms[v] = group.term(dots[v], input, zeros[v]);
          LLMC_UNROLL for (int v = 0; v < kVectors; ++v) {
            store(totals + v * kLanes, fma(terms[v], scales[v], load(totals + v * kLanes)));
          }
        };
        const Inputs* input = inputs;
        float* totals = sums[0] + first_row;
        for (const Inputs* last = inputs + tokens / 2 * 2; input != last; input += 2, totals += 2 * kStripRows) {
          add_token(input[0], totals);
          add_token(input[1], totals + kStripRows);
        }
        if (tokens % 2) add_token(*input, totals);
      }
    }
  }
}

}  // namespace

Multiplier int8_multiplier(const Matrix& weight) {
  Multiplier chosen{kMaxTileTokens};
  with_format(weight, [&](auto format) {
    if constexpr (format.kBits && format.kCoding != kFp8) chosen.multiply = multiply<Group<decltype(format)>>;
  });
  return chosen;
}

}  // namespace llmc
