// The mean or the maximum of each sequence's rows. A block has 32 columns of one sequence, and its warps share the
// rows.
#include "device.cuh"

namespace llmc {
namespace {

constexpr int kWarps = 8;

__global__ void pool_kernel(PoolRows op) {
  __shared__ float of_warp[kWarps][32];
  pdl_launch_dependents();
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, column = blockIdx.y * 32 + lane;
  const int first = op.first[blockIdx.x], end = op.sequence[blockIdx.x].first_token + op.sequence[blockIdx.x].count;
  const auto combine = [&](float a, float b) { return op.maximum ? (a > b ? a : b) : a + b; };
  pdl_wait();
  float total = op.maximum ? -INFINITY : 0.f;
#pragma unroll 4
  for (int token = first + warp; token < end; token += kWarps) {
    if (column < op.width) total = combine(total, op.x[int64_t(token) * op.width + column]);
  }
  of_warp[warp][lane] = total;
  __syncthreads();
  if (warp || column >= op.width) return;
  for (int other = 1; other < kWarps; ++other) total = combine(total, of_warp[other][lane]);
  op.out[int64_t(blockIdx.x) * op.width + column] = op.maximum ? total : total / (end - first);
}

}  // namespace

void pool_rows(const PoolRows& op) {
  launch<pool_kernel>(dim3(op.sequences, ceil_div(op.width, 32)), 32 * kWarps, 0, op);
}

}  // namespace llmc
