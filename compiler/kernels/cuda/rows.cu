// Small operations that treat each token's row alone, a block to a row.
#include "norm.cuh"

namespace llmc {
namespace {

constexpr int kThreads = 256;

__global__ void normalize_rows(const float* x, int width, Norm norm, const float* residual, float* out) {
  pdl_launch_dependents();
  const Floats gamma = first_gamma(norm, width);
  pdl_wait();
  const int64_t first = int64_t(blockIdx.x) * width;
  const RowNorm row(x + first, width, norm, gamma);
  for (int column = 8 * threadIdx.x; column < width; column += 8 * kThreads) {
    Floats values = row.eight(column);
    const Floats added = residual ? load<Floats>(residual + first + column) : Floats{};
#pragma unroll
    for (int i = 0; i < 8; ++i) values.at[i] += added.at[i];
    store(out + first + column, values);
  }
}

__global__ void pick_rows(const float4* x, int width, const int32_t* rows, float4* out) {
  pdl_launch_dependents();
  pdl_wait();
  const float4* from = x + int64_t(rows[blockIdx.x]) * width;
  for (int i = threadIdx.x; i < width; i += kThreads) out[int64_t(blockIdx.x) * width + i] = from[i];
}

}  // namespace

void normalize(const Normalize& op) {
  launch<normalize_rows>(op.tokens, kThreads, 0, op.x, op.width, op.norm, op.residual, op.out);
}

void gather_rows(const GatherRows& op) {
  launch<pick_rows>(op.count, kThreads, 0, reinterpret_cast<const float4*>(op.x), op.words / 4, op.rows,
                    reinterpret_cast<float4*>(op.out));
}

}  // namespace llmc
