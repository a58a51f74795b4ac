// The layout of packed matrices. A band is 16 rows (the M of one MMA), and a tile is 64 columns of a band: four MMA
// steps. With g = lane / 4 and t = lane % 4, a lane holds columns 16t to 16t + 15 of rows g and g + 8, in one group.
//
// Unquantized bands are row-major, as cuBLAS wants them. A quantized band is
//   codes    [tiles][bits / 4][32 lanes] of 16 bytes, ordered to unpack straight into mma()'s A fragment
//   scales   [tiles][8 g][2 groups] pairs, for rows g and g + 8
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

// With Fp4, the codes are E2M1 floats.
template <int Bits, bool Zeros, bool Fp4 = false>
struct QuantizedTile {
  static constexpr int kBits = Bits;
  static constexpr int kCodeBytes = kBandRows * kColumnTile * Bits / 8;
  static constexpr int kScaleBytes = 16 * sizeof(Pair);
  static constexpr int kSlotBytes = kCodeBytes + kScaleBytes * (1 + Zeros);
  // 4 bits: word `step` has a[i] in nibbles i and i + 4. 8 bits: word 2 * step + i / 2 has a[i] in its half i % 2.
  unsigned words[Bits];
  Pair scales, offsets;

  // Where a lane's 16 bytes lie. This swizzle swaps the two groups in every other pair of rows, so that a warp can also
  // read one group of all rows from shared memory without a bank conflict.
  static __device__ __forceinline__ int place_of(int lane) { return lane ^ (lane >> 2 & 2); }

  struct Reader {
    char* codes;
    Pair* scales;
    int tiles;

    __device__ Reader(const Matrix& matrix, int band) : tiles(matrix.columns / kColumnTile) {
      char* first = matrix.data + int64_t(band) * (tiles * kSlotBytes);
      codes = first + place_of(threadIdx.x % 32) * 16;
      scales = reinterpret_cast<Pair*>(first + tiles * kCodeBytes) + threadIdx.x % 32 / 2;
    }
    __device__ __forceinline__ QuantizedTile operator[](int tile) const {
      QuantizedTile out;
#pragma unroll
      for (int i = 0; i < Bits / 4; ++i) {
        const uint4 part = load_streaming(codes + tile * kCodeBytes + i * 512);
        memcpy(out.words + 4 * i, &part, 16);
      }
      out.scales = scales[tile * 16];
      if constexpr (Zeros) out.offsets = scales[(tiles + tile) * 16];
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
      for (int at = 0; at < kCodeBytes; at += 512) cp_async(slot + at, codes + band * band_bytes + at);
      if (threadIdx.x % 32 < (kSlotBytes - kCodeBytes) / 16) cp_async(slot + kCodeBytes, scales + band * band_bytes);
    }
  };
  static __device__ __forceinline__ QuantizedTile take(const Matrix&, int, int, unsigned slot) {
    const unsigned lane = threadIdx.x % 32;
    return from_shared(slot, slot + (kCodeBytes + lane / 2 * unsigned(sizeof(Pair)) - 16 * lane), kScaleBytes);
  }

  // From the lane's own addresses. Its offsets lie `offsets_after` bytes after its scales.
  static __device__ __forceinline__ QuantizedTile from_shared(unsigned codes, unsigned scales, int offsets_after) {
    QuantizedTile out;
#pragma unroll
    for (int i = 0; i < Bits / 4; ++i) {
      const uint4 part = load<uint4>(__cvta_shared_to_generic(codes + i * 512));
      memcpy(out.words + 4 * i, &part, 16);
    }
    out.scales = in_shared<Pair>(scales);
    if constexpr (Zeros) out.offsets = in_shared<Pair>(scales + offsets_after);
    return out;
  }

  // Makes every weight 0.
  __device__ __forceinline__ void clear() { scales = offsets = pair_of(0, 0); }

  // Which word, and which bit of it, holds element `second` of a[i].
  static constexpr __device__ int word_of(int step, int i) { return Bits == 4 ? step : 2 * step + i / 2; }
  static constexpr __device__ int shift_of(int i, int second) {
    return Bits == 4 ? 4 * i + 16 * second : 16 * (i % 2) + 8 * second;
  }

  // Converts without an I2F: the code is ORed into the mantissa of 2^23, whose last bit is worth 1, and 2^23 is
  // subtracted. centre() does the same in 16 bits, two codes at a time.
  __device__ __forceinline__ float exact(int step, int i, int second) const {
    const unsigned code = words[word_of(step, i)] >> shift_of(i, second) & ((1 << Bits) - 1);
    const float centred = Fp4 ? __uint_as_float((code & 7) << 22 | (code & 8) << 28) * 0x1p126f  // as in widened()
                              : __uint_as_float(code | 0x4b000000u) - (8388608.f + (1 << Bits) / 2);
    return centred * float(i % 2 ? scales.y : scales.x) + (Zeros ? float(i % 2 ? offsets.y : offsets.x) : 0.f);
  }

  __device__ __forceinline__ void unpack(int step, Pair (&a)[4]) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
#if LLMC_DTYPE != 0
      if constexpr (Bits == 4 || LLMC_DTYPE == 1) {
        const auto of_row = [&](Pair both) { return i % 2 ? Pair{both.y, both.y} : Pair{both.x, both.x}; };
        const Pair centred = Fp4 ? widened(words[step], i) : centre(words[word_of(step, i)], i);
        a[i] = Zeros ? __hfma2(centred, of_row(scales), of_row(offsets)) : __hmul2(centred, of_row(scales));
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

  // An E2M1's three low bits become the last two of a wider float's exponent and the first of its mantissa. That float
  // is too small by the difference of the exponents' biases: 2^14 in float16, and 2^126 in bfloat16.
  static __device__ __forceinline__ Pair widened(unsigned word, int i) {
    constexpr int kFirstBit = LLMC_DTYPE == 1 ? 9 : 6;
    const unsigned moved = 4 * i < kFirstBit ? word << (kFirstBit - 4 * i) : word >> (4 * i - kFirstBit);
    const Pair small = masked(moved, 0x00070007 << kFirstBit, word << (12 - 4 * i) & 0x80008000);
    return __hmul2(small, both(LLMC_DTYPE == 1 ? 0x7400 : 0x7e80));
  }

  static __device__ __forceinline__ Pair centre(unsigned word, int i) {
    if (LLMC_DTYPE == 2) return __hsub2(masked(word >> 4 * i, 0x000f000f, 0x43004300), both(0x4308));  // 128 + 8
    if (Bits == 8) return __hsub2(bits_as<Pair>(__byte_perm(word, 0x64, i % 2 ? 0x4342 : 0x4140)), both(0x6480));
    word >>= i / 2 * 8;
    if (i % 2 == 0) return __hsub2(masked(word, 0x000f000f, 0x64006400), both(0x6408));  // 1024 + 8
    return __hsub2(masked(word, 0x00f000f0, 0x54005400), both(0x5480));  // 64 + 8: at 64, bit 4 is worth 1
  }
#endif
};

template <class Tile>
struct Kind {
  using Type = Tile;
};

// Calls `use` with the Kind of the matrix's tiles.
template <class Use>
void with_tile(const Matrix& matrix, Use use) {
  if (matrix.bits == 0) return use(Kind<DenseTile>{});
  if (matrix.bits == 8)
    return matrix.zeros ? use(Kind<QuantizedTile<8, true>>{}) : use(Kind<QuantizedTile<8, false>>{});
  return matrix.zeros ? use(Kind<QuantizedTile<4, true>>{}) : use(Kind<QuantizedTile<4, false>>{});
}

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
