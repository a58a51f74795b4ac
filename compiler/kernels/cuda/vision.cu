// The vision encoder's small operations.
#include "numbers.cuh"

namespace llmc {
namespace {

constexpr int kThreads = 256;

// blockIdx.x is a row.
__global__ void patch_rows(const __grid_constant__ Patches op) {
  pdl_launch_dependents();
  pdl_wait();
  const int across = op.side / op.patch, area = op.patch * op.patch, index = int(blockIdx.x) - op.blank_rows;
  Real* out = static_cast<Real*>(op.out) + int64_t(blockIdx.x) * op.width;
  for (int i = threadIdx.x; i < op.width; i += kThreads) {
    float value = 0;
    if (index >= 0 && i < 3 * area) {
      const int colour = i / area;
      const int y = index / across * op.patch + i % area / op.patch, x = index % across * op.patch + i % op.patch;
      value = (op.pixels[(y * op.side + x) * 3 + colour] / 255.f - op.mean[colour]) / op.deviation[colour];
    }
    out[i] = Real(value);
  }
}

// Here and below, blockIdx is (token, queries or keys or values).
__global__ void square_rows(const Real* qkv, int width, float* out) {
  pdl_launch_dependents();
  pdl_wait();
  const Real* x = qkv + (int64_t(blockIdx.x) * 3 + blockIdx.y) * width;
  float sum = 0;
  for (int column = 8 * threadIdx.x; column < width; column += 8 * kThreads) {
    const Floats values = load_floats(x + column);
#pragma unroll
    for (int i = 0; i < 8; ++i) sum += values.at[i] * values.at[i];
  }
  sum = block_sum(sum);
  if (threadIdx.x == 0) out[2 * blockIdx.x + blockIdx.y] = sum;
}

__global__ void scale_rows(const __grid_constant__ WideNorm op) {
  pdl_launch_dependents();
  pdl_wait();
  const int64_t first = (int64_t(blockIdx.x) * 3 + blockIdx.y) * op.width;
  const bool normed = blockIdx.y < 2;
  const float* weight = blockIdx.y ? op.key_weight : op.query_weight;
  const float factor = normed ? rsqrtf(op.squares[2 * blockIdx.x + blockIdx.y] / op.whole_width + op.eps) : 1.f;
  for (int column = 8 * threadIdx.x; column < op.width; column += 8 * kThreads) {
    Floats values = load_floats(static_cast<const Real*>(op.qkv) + first + column);
    if (normed) {
      const Floats weights = load<Floats>(weight + column);
#pragma unroll
      for (int i = 0; i < 8; ++i) values.at[i] *= factor * weights.at[i];
    }
    store(static_cast<Real*>(op.out) + first + column, narrowed(values));
  }
}

}  // namespace

void cut_patches(const Patches& op) { launch<patch_rows>(op.rows, kThreads, 0, op); }

void sum_squares(const void* qkv, int tokens, int width, float* out) {
  launch<square_rows>(dim3(tokens, 2), kThreads, 0, static_cast<const Real*>(qkv), width, out);
}

void wide_norm(const WideNorm& op) { launch<scale_rows>(dim3(op.tokens, 3), kThreads, 0, op); }

}  // namespace llmc
