// The layout of packed matrices. A band is 16 rows (the M of one MMA), and a tile is 64 columns of a band: four MMA
// steps. With g = lane / 4 and t = lane % 4, a lane holds columns 16t to 16t + 15 of rows g and g + 8, in one group.
//
// Unquantized bands are row-major, as cuBLAS wants them. A quantized band is
//   codes    for each tile, [bits / 4][32 lanes] of 16 bytes and then [bits % 4][32 lanes] of 4 bytes, ordered to
//            unpack straight into mma()'s A fragment
//   scales   [tiles][8 g][2 or 4 groups] pairs, for rows g and g + 8
//   offsets  likewise, if there are zeros: (2^(bits - 1) - zero) * scale
//
// A Reader loads a band's tiles straight to registers. Such loads cannot be waited for one by one, so GEMV and GEMM use
// an AsyncLoader, which keeps several tiles in flight: request() starts a cp.async of its current tile into a slot in
// shared memory, and take() reads that slot after cp_async_wait() and __syncwarp(). Slot addresses include 16 * lane.
#pragma once

#include "numbers.cuh"

namespace llmc {

constexpr int kBandRows = 16;

// Weights are read once, so they are kept out of L1.
__device__ __forceinline__ uint4 load_streaming(const void* address) {
  uint4 value;
  asm volatile("ld.global.nc.L1::no_allocate.v4.u32 {%0,%1,%2,%3}, [%4];"
               : "=r"(value.x), "=r"(value.y), "=r"(value.z), "=r"(value.w)
               : "l"(address));
  return value;
}

struct DenseTile {
  static constexpr int kBits = 0;
  static constexpr Coding kCoding = kInteger;
  static constexpr int kSlotRow = kColumnTile * 2 + 16;  // padded, so that neighbouring rows use other banks
  // float32 tiles would not fit every GPU's shared memory, so they are only prefetched into L2.
  static constexpr int kSlotBytes = sizeof(Real) == 2 ? kBandRows * kSlotRow : 0;
  Eight values[2][2];  // [row][half of the lane's columns]

  struct Reader {
    const Real* first;
    int columns;

    __device__ Reader(const Matrix& matrix, int band) : columns(matrix.columns) {
      const int lane = threadIdx.x % 32;
      first =
          reinterpret_cast<const Real*>(matrix.data) + int64_t(band * kBandRows + lane / 4) * columns + lane % 4 * 16;
    }
    __device__ __forceinline__ DenseTile operator[](int tile) const {
      DenseTile out;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        out.values[i / 2][i % 2] = load<Eight>(first + i / 2 * 8 * columns + tile * kColumnTile + i % 2 * 8);
      }
      return out;
    }
  };

  struct AsyncLoader {
    const Real* first;  // eight lanes to a row
    int columns;

    __device__ AsyncLoader(const Matrix& matrix, int band, int tile) : columns(matrix.columns) {
      const int lane = threadIdx.x % 32;
      first =
          reinterpret_cast<const Real*>(matrix.data) + int64_t(band * kBandRows + lane / 8) * columns + lane % 8 * 8;
      move(0, tile);
    }
    __device__ __forceinline__ void move(int bands, int tiles) {
      first += bands * kBandRows * columns + tiles * kColumnTile;
    }
    __device__ __forceinline__ void request(int band, unsigned slot) const {
#pragma unroll
      for (int row = 0; row < kBandRows; row += 4) {
        const Real* from = first + (band * kBandRows + row) * columns;
        kSlotBytes ? cp_async(slot + threadIdx.x % 32 / 8 * 16 + row * kSlotRow, from) : prefetch(from);
      }
    }
  };
  static __device__ __forceinline__ DenseTile take(const Matrix& matrix, int band, int tile, unsigned slot) {
    if (!kSlotBytes) return Reader(matrix, band)[tile];
    const unsigned lane = threadIdx.x % 32, own = slot + (lane / 4 * kSlotRow + lane % 4 * 32 - 16 * lane);
    DenseTile out;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      out.values[i / 2][i % 2] = load<Eight>(__cvta_shared_to_generic(own + i / 2 * 8 * kSlotRow + i % 2 * 16));
    }
    return out;
  }

  // Element `second` of unpack()'s a[i], without its rounding.
  __device__ __forceinline__ float exact(int step, int i, int second) const {
    const Pair pair = values[i % 2][step / 2].pair[step % 2 * 2 + i / 2];
    return float(second ? pair.y : pair.x);
  }

  // The A fragment for the lane's columns 4 * step to 4 * step + 3.
  __device__ __forceinline__ void unpack(int step, Pair (&a)[4]) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) a[i] = values[i % 2][step / 2].pair[step % 2 * 2 + i / 2];
  }
};

template <int Bits, bool Zeros, Coding Codes = kInteger, int GroupSize = kGroup>
struct QuantizedTile {
  static constexpr int kBits = Bits, kGroupSize = GroupSize;
  static constexpr Coding kCoding = Codes;
  static constexpr bool kZeros = Zeros, kPlainInt4 = Bits == 4 && Codes == kInteger && GroupSize == kGroup;
  static constexpr int kLowBits = low_plane_bits(Bits), kHighBits = Bits - kLowBits;
  static constexpr int kScaleLanes = GroupSize / 16, kScalePairs = 32 / kScaleLanes;  // that share a pair; in a tile
  static constexpr int kCodeBytes = kBandRows * kColumnTile * Bits / 8;
  static constexpr int kScaleBytes = kScalePairs * sizeof(Pair);
  static constexpr int kSlotBytes = kCodeBytes + kScaleBytes * (1 + Zeros);
  unsigned words[Bits];  // the low plane, and then the high one
  Pair scales, offsets;

  // Where a lane's 16 bytes lie. This swizzle swaps the two groups in every other pair of rows, so that a warp can also
  // read one group of all rows from shared memory without a bank conflict.
  static __device__ __forceinline__ int place_of(int lane) { return Bits % 4 ? lane : lane ^ (lane >> 2 & 2); }

  // Where one of the lane's last Bits % 4 words lies, in bytes from its place.
  static __device__ __forceinline__ int odd_word_at(int word) { return 128 * word - 12 * int(threadIdx.x % 32); }

  struct Reader {
    char* codes;
    Pair* scales;
    int tiles;

    __device__ Reader(const Matrix& matrix, int band) : tiles(matrix.columns / kColumnTile) {
      char* first = matrix.data + int64_t(band) * (tiles * kSlotBytes);
      codes = first + place_of(threadIdx.x % 32) * 16;
      scales = reinterpret_cast<Pair*>(first + tiles * kCodeBytes) + threadIdx.x % 32 / kScaleLanes;
    }
    __device__ __forceinline__ unsigned& odd_word(int tile, int word) const {
      return *reinterpret_cast<unsigned*>(codes + tile * kCodeBytes + odd_word_at(word));
    }
    __device__ __forceinline__ QuantizedTile operator[](int tile) const {
      QuantizedTile out;
#pragma unroll
      for (int i = 0; i < Bits / 4; ++i) {
        const uint4 part = load_streaming(codes + tile * kCodeBytes + i * 512);
        memcpy(out.words + 4 * i, &part, 16);
      }
#pragma unroll
      for (int i = Bits / 4 * 4; i < Bits; ++i) out.words[i] = odd_word(tile, i);
      out.scales = scales[tile * kScalePairs];
      if constexpr (Zeros) out.offsets = scales[(tiles + tile) * kScalePairs];
      return out;
    }
  };

  struct AsyncLoader {
    const char* codes;
    const char* scales;  // the first lanes copy 16 bytes each of the scales, and then of the offsets
    int band_bytes;

    __device__ AsyncLoader(const Matrix& matrix, int band, int tile) {
      const Reader reader(matrix, band);
      const int lane = threadIdx.x % 32;
      const bool offset = Zeros && lane * 16 >= kScaleBytes;
      codes = reader.codes;
      scales = codes + ((lane - place_of(lane)) * 16 + reader.tiles * kCodeBytes +
                        (offset ? (reader.tiles - 1) * kScaleBytes : 0));
      band_bytes = reader.tiles * kSlotBytes;
      move(0, tile);
    }
    __device__ __forceinline__ void move(int bands, int tiles) {
      codes += bands * band_bytes + tiles * kCodeBytes;
      scales += bands * band_bytes + tiles * kScaleBytes;
    }
    // `band` is relative to the loader's current band.
    __device__ __forceinline__ void request(int band, unsigned slot) const {
#pragma unroll
      for (int at = 0; at < kCodeBytes; at += 512) {
        const bool within = at + 512 <= kCodeBytes || int(threadIdx.x % 32) < Bits % 4 * 8;
        if (within) cp_async(slot + at, codes + band * band_bytes + at);
      }
      if (threadIdx.x % 32 < (kSlotBytes - kCodeBytes) / 16) cp_async(slot + kCodeBytes, scales + band * band_bytes);
    }
  };
  static __device__ __forceinline__ QuantizedTile take(const Matrix&, int, int, unsigned slot) {
    const unsigned lane = threadIdx.x % 32;
    return from_shared(slot, slot + (kCodeBytes + lane / kScaleLanes * unsigned(sizeof(Pair)) - 16 * lane),
                       kScaleBytes);
  }

  // From the lane's own addresses. Its offsets lie `offsets_after` bytes after its scales.
  static __device__ __forceinline__ QuantizedTile from_shared(unsigned codes, unsigned scales, int offsets_after) {
    QuantizedTile out;
#pragma unroll
    for (int i = 0; i < Bits / 4; ++i) {
      const uint4 part = load<uint4>(__cvta_shared_to_generic(codes + i * 512));
      memcpy(out.words + 4 * i, &part, 16);
    }
#pragma unroll
    for (int i = Bits / 4 * 4; i < Bits; ++i) out.words[i] = in_shared<unsigned>(codes + odd_word_at(i));
    out.scales = in_shared<Pair>(scales);
    if constexpr (Zeros) out.offsets = in_shared<Pair>(scales + offsets_after);
    return out;
  }

  // Makes every weight 0.
  __device__ __forceinline__ void clear() { scales = offsets = pair_of(0, 0); }

  // Whether codes are widened four at a time, from the bytes of a word. Then they lie in the order of their use.
  // Otherwise a pair's two codes lie at the same place in the halves of a word.
  static constexpr bool kByBytes = Bits == 8 || Codes == kNl4;
  static constexpr int kMiddle = kByBytes ? 128 : 1 << (Bits - 1);

  // The first bit of element `second` of a[i], in a plane of `width` bits.
  static constexpr __device__ int bit_of(int width, int step, int i, int second) {
    const int pair = 4 * step + i;
    return kByBytes ? (2 * pair + second) * width : pair * width / 16 * 32 + pair * width % 16 + 16 * second;
  }

  // The codes start as zeros.
  __device__ __forceinline__ void put(int step, int i, int second, unsigned code) {
    const int low = bit_of(kLowBits, step, i, second), high = bit_of(kHighBits, step, i, second);
    words[low / 32] |= (code & ((1 << kLowBits) - 1)) << low % 32;
    if constexpr (kHighBits > 0) words[kLowBits + high / 32] |= code >> kLowBits << high % 32;
  }

  // With kByBytes, a[2 * half] and a[2 * half + 1] as 8-bit codes. Those of NL4 are its values plus 128.
  __device__ __forceinline__ unsigned bytes(int step, int half) const {
    if constexpr (Codes == kNl4) {
      constexpr auto four_from = [](int first) {
        constexpr int kValues[] = {LLMC_NL4_VALUES};
        unsigned word = 0;
        for (int i = 0; i < 4; ++i) word |= unsigned(kValues[first + i] + 128) << 8 * i;
        return word;
      };
      constexpr unsigned kFirst = four_from(0), kSecond = four_from(4), kThird = four_from(8), kFourth = four_from(12);
      const unsigned nibbles = words[step] >> 16 * half, index = nibbles & 0x7777;
      return __byte_perm(__byte_perm(kFirst, kSecond, index), __byte_perm(kThird, kFourth, index),
                         (nibbles >> 1 & 0x4444) | 0x3210);
    } else {
      return words[(2 * step + half) % Bits];
    }
  }

  __device__ __forceinline__ unsigned code(int step, int i, int second) const {
    if constexpr (kByBytes) return bytes(step, i / 2) >> (16 * (i % 2) + 8 * second) & 255;
    const int low = bit_of(kLowBits, step, i, second), high = bit_of(kHighBits, step, i, second);
    unsigned out = words[low / 32] >> low % 32 & ((1 << kLowBits) - 1);
    if constexpr (kHighBits > 0) out |= (words[kLowBits + high / 32] >> high % 32 & ((1 << kHighBits) - 1)) << kLowBits;
    return out;
  }

  // Converts without an I2F: the code is ORed into the mantissa of 2^23, whose last bit is worth 1, and 2^23 is
  // subtracted. centre() does the same in 16 bits, two codes at a time. Floats are converted as in widened().
  __device__ __forceinline__ float exact(int step, int i, int second) const {
    const unsigned own = code(step, i, second);
    const float value = Codes == kFp4   ? __uint_as_float((own & 7) << 22 | (own & 8) << 28) * 0x1p126f
                        : Codes == kFp8 ? __uint_as_float((own & 127) << 20 | (own & 128) << 24) * 0x1p112f
                                        : __uint_as_float(own | 0x4b000000u) - (8388608.f + kMiddle);
    return value * float(i % 2 ? scales.y : scales.x) + (Zeros ? float(i % 2 ? offsets.y : offsets.x) : 0.f);
  }

  __device__ __forceinline__ void unpack(int step, Pair (&a)[4]) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
#if LLMC_DTYPE != 0
      if constexpr (!kByBytes || Codes == kFp8 || LLMC_DTYPE == 1) {  // bfloat16 cannot hold an 8-bit integer's code
        const auto of_row = [&](Pair both) { return i % 2 ? Pair{both.y, both.y} : Pair{both.x, both.x}; };
        const Pair value = Codes == kFp4 || Codes == kFp8 ? widened(step, i) : centre(step, i);
        a[i] = Zeros ? __hfma2(value, of_row(scales), of_row(offsets)) : __hmul2(value, of_row(scales));
        continue;
      }
#endif
      a[i] = pair_of(exact(step, i, 0), exact(step, i, 1));
    }
  }

#if LLMC_DTYPE != 0
  static __device__ __forceinline__ Pair masked(unsigned word, unsigned mask, unsigned base) {
    unsigned out;
    asm("lop3.b32 %0, %1, %2, %3, 0xea;" : "=r"(out) : "r"(word), "r"(mask), "r"(base));  // word & mask | base
    return bits_as<Pair>(out);
  }

  static __device__ __forceinline__ Pair both(unsigned bits) { return bits_as<Pair>(bits * 0x10001u); }

  static __device__ __forceinline__ unsigned shifted_left(unsigned word, int by) {
    return by < 0 ? word >> -by : word << by;
  }

  // A small float's exponent and mantissa become the last bits of a wider one's exponent and the first of its mantissa.
  // That float is too small by the difference of the exponents' biases: for E2M1, 2^14 in float16 and 2^126 in
  // bfloat16. For E4M3 it is 2^8 and 2^120, and a code stands for 2^-8 of its float.
  __device__ __forceinline__ Pair widened(int step, int i) const {
    if constexpr (Codes == kFp8) {
      unsigned extended;  // each byte with its sign, to 16 bits
      asm("prmt.b32 %0, %1, 0, %2;" : "=r"(extended) : "r"(bytes(step, i / 2)), "r"(i % 2 ? 0xb3a2 : 0x9180));
      if (LLMC_DTYPE == 1) return bits_as<Pair>(extended << 7 & 0xbf80bf80);
      return __hmul2(bits_as<Pair>(extended << 4 & 0x87f087f0), both(0x7780));
    } else {
      constexpr int kFirstBit = LLMC_DTYPE == 1 ? 9 : 6;
      const unsigned word = words[step % Bits], moved = shifted_left(word, kFirstBit - 4 * i);
      const Pair small = masked(moved, 0x00070007 << kFirstBit, word << (12 - 4 * i) & 0x80008000);
      return __hmul2(small, both(LLMC_DTYPE == 1 ? 0x7400 : 0x7e80));
    }
  }

  __device__ __forceinline__ Pair centre(int step, int i) const {
    constexpr unsigned kBase = LLMC_DTYPE == 1 ? 0x6400 : 0x4300;  // 1024 or 128, whose last bit is worth 1
    if constexpr (kByBytes) {
      return __hsub2(bits_as<Pair>(__byte_perm(bytes(step, i / 2), 0x64, i % 2 ? 0x4342 : 0x4140)), both(0x6480));
    } else if constexpr (Bits == 4 && LLMC_DTYPE == 1) {
      const unsigned word = words[step] >> i / 2 * 8;
      if (i % 2 == 0) return __hsub2(masked(word, 0x000f000f, 0x64006400), both(0x6408));  // 1024 + 8
      return __hsub2(masked(word, 0x00f000f0, 0x54005400), both(0x5480));  // 64 + 8: at 64, bit 4 is worth 1
    } else {
      const int low = bit_of(kLowBits, step, i, 0), high = bit_of(kHighBits, step, i, 0);
      Pair raised = masked(words[low / 32] >> low % 32, ((1 << kLowBits) - 1) * 0x10001, kBase * 0x10001);
      if constexpr (kHighBits > 0) {
        raised = masked(shifted_left(words[kLowBits + high / 32], kLowBits - high % 32),
                        ((1 << Bits) - (1 << kLowBits)) * 0x10001, bits_as<unsigned>(raised));
      }
      return __hsub2(raised, both(kBase + kMiddle));
    }
  }
#endif
};

inline bool is_plain_int4(const Matrix& matrix) {
  return matrix.bits == 4 && matrix.coding == kInteger && matrix.group == kGroup;
}

template <class Tile>
struct Kind {
  using Type = Tile;
};

#ifdef LLMC_FORMATS
// Calls `use` with the Kind of the matrix's tiles.
template <class Use>
void with_tile(const Matrix& matrix, Use use) {
  with_format(matrix, [&](auto format) {
    using F = decltype(format);
    if constexpr (F::kBits == 0) {
      use(Kind<DenseTile>{});
    } else {
      use(Kind<QuantizedTile<F::kBits, F::kZeros, F::kCoding, F::kGroupSize>>{});
    }
  });
}
#endif

// A lane's 16 weights of row g (`lower` false) or g + 8, in order.
template <class Tile>
__device__ __forceinline__ void unpack_row(const Tile& tile, bool lower, Eight (&out)[2]) {
#pragma unroll
  for (int step = 0; step < 4; ++step) {
    Pair a[4];
    tile.unpack(step, a);
    out[step / 2].pair[step % 2 * 2] = lower ? a[1] : a[0];
    out[step / 2].pair[step % 2 * 2 + 1] = lower ? a[3] : a[2];
  }
}

// Writes the dequantized matrix row-major, as cuBLAS wants it.
void dequantize(const Matrix& matrix, Real* out);

}  // namespace llmc
