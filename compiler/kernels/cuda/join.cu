// Adds a block's normed result to the residual stream, and norms that for the next block. A block has one token, whose
// row stays in registers from the first load to the last store.
#include "numbers.cuh"

namespace llmc {
namespace {

constexpr int kThreads = 512, kPartColumns = 8 * kThreads, kMaxParts = 4;

// A thread's share of a row: eight columns of each part. Those beyond the width hold 0.
template <int Parts>
struct Row {
  Floats part[Parts];
  int width;

  static __device__ __forceinline__ int column(int p) { return p * kPartColumns + 8 * threadIdx.x; }

  __device__ __forceinline__ Row(const float* row, int width) : width(width) {
#pragma unroll
    for (int p = 0; p < Parts; ++p) part[p] = column(p) < width ? load<Floats>(row + column(p)) : Floats{};
  }

  // Calls use(value, p, i) for each value within the width.
  template <class Use>
  __device__ __forceinline__ void each(Use use) {
#pragma unroll
    for (int p = 0; p < Parts; ++p) {
      if (column(p) >= width) continue;
#pragma unroll
      for (int i = 0; i < 8; ++i) use(part[p].at[i], p, i);
    }
  }

  __device__ __forceinline__ void add(const Row& other) {
    each([&](float& value, int p, int i) { value += other.part[p].at[i]; });
  }

  // Every thread of the block takes part.
  __device__ __forceinline__ void normalize(const Norm& norm) {
    const Row weight(norm.weight, width);
    if (norm.bias) {
      float sum = 0;
      each([&](float value, int, int) { sum += value; });
      const float mean = block_sum(sum) / width;
      each([&](float& value, int, int) { value -= mean; });
    }
    float squares = 0;
    each([&](float value, int, int) { squares += value * value; });
    const float factor = rsqrtf(block_sum(squares) / width + norm.eps);
    each([&](float& value, int p, int i) { value *= factor * weight.part[p].at[i]; });
    if (norm.bias) add(Row(norm.bias, width));
  }
};

__device__ __forceinline__ void prefetch_weight(const Norm& norm, int width) {
  for (int column = 8 * threadIdx.x; norm.weight && column < width; column += kPartColumns) {
    prefetch_l1(norm.weight + column);
  }
}

template <int Parts>
__global__ void __launch_bounds__(kThreads, Parts <= 2 ? 2 : 1) join_kernel(const __grid_constant__ Join op) {
  pdl_launch_dependents();
  prefetch_weight(op.x_norm, op.width);
  prefetch_weight(op.other_norm, op.width);
  prefetch_weight(op.norm, op.width);
  prefetch_weight(op.next_norm, op.width);
  const float scale = op.scale ? *op.scale : 1;
  pdl_wait();
  const int64_t first = int64_t(blockIdx.x) * op.width;
  Row<Parts> row(op.x + first, op.width);
  if (op.other) {
    Row<Parts> other(op.other + first, op.width);
    row.normalize(op.x_norm);
    other.normalize(op.other_norm);
    row.add(other);
  }
  const Row<Parts> stream(op.stream + first, op.width);
  row.normalize(op.norm);
  row.each([&](float& value, int p, int i) { value = (value + stream.part[p].at[i]) * scale; });
#pragma unroll
  for (int p = 0; p < Parts; ++p) {
    if (row.column(p) < op.width) store(op.stream + first + row.column(p), row.part[p]);
  }
  if (op.next_norm.weight) row.normalize(op.next_norm);
  row.each([](float& value, int, int) { value = fabsf(value) > kLargest ? copysignf(kLargest, value) : value; });
#pragma unroll
  for (int p = 0; p < Parts; ++p) {
    if (row.column(p) < op.width) store(static_cast<Real*>(op.out) + first + row.column(p), narrowed(row.part[p]));
  }
}

}  // namespace

void join(const Join& op) {
  if (op.width > kMaxParts * kPartColumns) throw std::runtime_error("the residual stream is too wide for post-norms");
  if (op.width <= kPartColumns) return launch<join_kernel<1>>(op.tokens, kThreads, 0, op);
  if (op.width <= 2 * kPartColumns) return launch<join_kernel<2>>(op.tokens, kThreads, 0, op);
  launch<join_kernel<kMaxParts>>(op.tokens, kThreads, 0, op);
}

}  // namespace llmc
