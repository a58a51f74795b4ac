// Rotates rows and rounds them to INT8: a step's inputs, and at load a matrix's weights. A block has one row.
#include "w8a8.cuh"

#if LLMC_WGMMA
#include <cuda/std/array>

namespace llmc {
namespace {

static_assert(kRotatedColumns == 32 * 8);  // a warp rotates a chunk of columns at a time, eight to a lane

// Without random signs, a chunk of like values, as a ReLU gives, would be rotated into one outlier.
__device__ __forceinline__ Pair with_random_signs(Pair pair, int place) {
  unsigned hash = (place + 1) * 0x9e3779b1u;
  hash = (hash ^ hash >> 15) * 0x85ebca6bu;
  return bits_as<Pair>(bits_as<unsigned>(pair) ^ (hash & 0x80008000u));
}

// The Hadamard transform of 256 values is H * X * H, where X is those as a 16 by 16 matrix and H is Sylvester's of that
// size. So it is four MMAs. The values come in no particular order, but in the same for inputs and weights.
struct Rotation {
  // H is divided by 16, so that no result exceeds the largest input. Each of the two products by it then divides a
  // chunk's Euclidean norm by 4, which gives kGain.
  static constexpr float kEntry = 1 / 16.f, kGain = 1 / 16.f;
  Pair hadamard[4];  // as mma()'s A fragment

  __device__ __forceinline__ Rotation() {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int row = lane / 4 + i % 2 * 8, column = lane % 4 * 2 + i / 2 * 8;
      const auto entry = [&](int at) { return __popc(row & at) % 2 ? -kEntry : kEntry; };
      hadamard[i] = pair_of(entry(column), entry(column + 1));
    }
  }

  __device__ __forceinline__ Eight operator()(Eight x) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) x.pair[i] = with_random_signs(x.pair[i], threadIdx.x % 32 * 4 + i);
    // Read as a B fragment, a product's accumulators are its transpose. So doing the same twice gives (H * X * H)^T.
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      float sums[2][4] = {};
      mma(sums[0], hadamard, x.pair[0], x.pair[1]), mma(sums[1], hadamard, x.pair[2], x.pair[3]);
#pragma unroll
      for (int i = 0; i < 4; ++i) x.pair[i] = pair_of(sums[i % 2][i / 2 * 2], sums[i % 2][i / 2 * 2 + 1]);
    }
    return x;
  }
};

// The bits of the largest magnitude, as a float. A NaN counts as largest, so it reaches the scale and is not lost.
template <int Chunks>
__device__ __forceinline__ unsigned largest_bits(const Eight (&values)[Chunks]) {
  Pair most = pair_of(0, 0);
#pragma unroll
  for (int i = 0; i < 4 * Chunks; ++i) most = __hmax2_nan(most, __habs2(values[i / 4].pair[i % 4]));
  return __float_as_uint(fabsf(float(__hmax_nan(most.x, most.y))));
}

// Adding 1.5 * 2^23 rounds a float to an integer, whose two's complement is then in its last byte.
__device__ __forceinline__ unsigned four_codes(Pair first, Pair second, float factor) {
  const auto code = [&](Real value) { return __float_as_uint(fmaf(float(value), factor, 12582912.f)); };
  return __byte_perm(__byte_perm(code(first.x), code(first.y), 0x40), __byte_perm(code(second.x), code(second.y), 0x40),
                     0x5410);
}

// Token blockIdx.x of `op` becomes that row of `out`, counting from `first_row`. A warp keeps its Chunks in registers.
template <int Chunks, int Threads>
__global__ void __launch_bounds__(Threads) quantize_kernel(Linear op, Int8Rows out, int first_row) {
  pdl_launch_dependents();
  const Floats gamma = first_gamma(op.norm, op.width);
  const Rotation rotate;
  pdl_wait();

  Eight values[Chunks];
  const auto read = [&](auto one, auto eight) {
#pragma unroll
    for (int i = 0; i < Chunks; ++i) {
      const int column = 8 * (i * Threads + threadIdx.x);
      if (!op.permutation) {
        values[i] = column < op.width ? eight(column) : narrowed(Floats{});
        continue;
      }
      Floats picked{};
      if (column < op.weight.columns) {
        const auto order = load<cuda::std::array<int, 8>>(op.permutation + column);
#pragma unroll
        for (int j = 0; j < 8; ++j) picked.at[j] = one(order[j]);
      }
      values[i] = narrowed(picked);
    }
  };
  with_input(op, blockIdx.x, gamma, read);
#pragma unroll
  for (int i = 0; i < Chunks; ++i) values[i] = rotate(values[i]);

  const float largest =
      __uint_as_float(over_block(largest_bits(values), [](unsigned a, unsigned b) { return max(a, b); }));
  const float factor = fminf(127 / largest, 3e38f);
  const int row = first_row + blockIdx.x, byte = threadIdx.x % 16 * 8 ^ row % 8 * 16;
  if (threadIdx.x == 0) out.scales()[row] = largest / (127 * Rotation::kGain);
#pragma unroll
  for (int i = 0; i < Chunks; ++i) {
    const int column_tile = (i * Threads + threadIdx.x) / 16;
    const Pair* pairs = values[i].pair;
    const uint2 codes{four_codes(pairs[0], pairs[1], factor), four_codes(pairs[2], pairs[3], factor)};
    if (column_tile < out.column_tiles) *reinterpret_cast<uint2*>(out.at(column_tile, row) + byte) = codes;
  }
}

void quantize(const Linear& op, const Int8Rows& out, int first_row) {
  static_assert(kMaxInt8Columns == 8 * 8 * 1024);
  const int lanes = out.column_tiles * kInt8TileBytes / 8;
  if (lanes <= 2 * 256) return launch<quantize_kernel<2, 256>>(op.tokens, 256, 0, op, out, first_row);
  if (lanes <= 4 * 256) return launch<quantize_kernel<4, 256>>(op.tokens, 256, 0, op, out, first_row);
  if (lanes <= 4 * 512) return launch<quantize_kernel<4, 512>>(op.tokens, 512, 0, op, out, first_row);
  launch<quantize_kernel<8, 1024>>(op.tokens, 1024, 0, op, out, first_row);
}

}  // namespace

Int8Rows quantize_inputs(const Linear& op, Scratch& scratch) {
  const Int8Rows out(scratch.take<char>(Int8Rows::bytes(op.tokens, op.weight.columns)), op.tokens, op.weight.columns);
  quantize(op, out, 0);
  return out;
}

// As many strips at a time as the scratch memory holds are dequantized, and then treated like the inputs of tokens.
void make_int8_copy(const Matrix& matrix, char* copy, Scratch scratch) {
  const int strips = std::clamp<int64_t>(scratch.left / (kStripRows * matrix.columns * sizeof(Real)), 1, 256);
  Real* const weights = scratch.take<Real>(int64_t(strips) * kStripRows * matrix.columns);
  for (int first_row = 0; first_row < matrix.rows; first_row += strips * kStripRows) {
    Linear rows{};
    rows.weight = matrix, rows.x = weights, rows.width = matrix.columns;
    rows.weight.data += first_row / kStripRows * matrix.strip_bytes();
    rows.weight.rows = rows.tokens = std::min(strips * kStripRows, matrix.rows - first_row);
    dequantize(rows.weight, weights);
    quantize(rows, Int8Rows(copy, matrix.rows, matrix.columns), first_row);
  }
  check(cudaStreamSynchronize(stream), "packing weights");  // with PDL, kernels read weights before pdl_wait()
}

}  // namespace llmc

#endif
