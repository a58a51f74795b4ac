// The ways in which a warp of the streamed product comes by the inputs to its runs.
//
// Each is made before pdl_wait(), and has shared_bytes() of shared memory. For each run, start() sets the inputs
// on their way to the product. With kRounds, finish() follows, and is told the warp's next run, or -1 after the last.
//
// Every block reads all the inputs, and that takes time by the request to L2, whether for half a line or a whole one.
#pragma once

#include "tma.cuh"
#include "linear.cuh"
#include "gemv_tma_mma.cuh"

namespace llmc {

constexpr int kStreamWarps = 16, kRoundColumns = kStreamWarps * kRunColumns;

// Straight from global memory. Without Rounds, a warp has a single run.
template <bool Rounds>
struct DirectInputs {
  static constexpr bool kRounds = Rounds;
  static constexpr int shared_bytes(int) { return 0; }

  __device__ __forceinline__ DirectInputs(const Linear&, int, void*) {}

  template <class Product>
  __device__ __forceinline__ void start(const Linear& op, const Grouped& x, int run, Product& product) {
    product.read_inputs({x.first + run * kRunGroups * x.group_stride, x.token_stride, x.group_stride}, op.tokens);
  }
  template <class Product>
  __device__ __forceinline__ void finish(const Linear&, const Grouped&, int, Product&) {}
};

// Row-major inputs by bulk copies, which ask for whole lines and can run a round ahead.
struct CopiedInputs {
  static constexpr bool kRounds = true;
  static constexpr int kRowBytes = kRunColumns * sizeof(Real);
  static constexpr int kRowStride = kRowBytes + 64;  // so that neighbouring tokens use other banks
  static constexpr int shared_bytes(int tokens) { return kStreamWarps * tokens * kRowStride; }

  unsigned rows, barrier;
  int odd = 0;
  bool requested = false;

  __device__ __forceinline__ CopiedInputs(const Linear& op, int warp, void* shared) {
    __shared__ uint64_t arrivals[kStreamWarps];
    rows = __cvta_generic_to_shared(shared) + warp * op.tokens * kRowStride;
    barrier = __cvta_generic_to_shared(arrivals + warp);
    if (elected()) open_barrier(barrier);
    __syncwarp();
  }

  template <class Product>
  __device__ __forceinline__ void start(const Linear& op, const Grouped& x, int run, Product&) {
    if (!requested) request(op, x, run);
    requested = true;
  }
  template <class Product>
  __device__ __forceinline__ void finish(const Linear& op, const Grouped& x, int next_run, Product& product) {
    await_phase(barrier, odd);
    odd ^= 1;
    product.read_inputs({&in_shared<Real>(rows), kRowStride / sizeof(Real), kGroup}, op.tokens);
    if (next_run < 0) return;
    fence_shared();
    __syncwarp();
    request(op, x, next_run);
  }

 private:
  __device__ __forceinline__ void request(const Linear& op, const Grouped& x, int run) const {
    if (!elected()) return;
    expect_bytes(barrier, op.tokens * kRowBytes);
    for (int token = 0; token < op.tokens; ++token) {
      copy_range(rows + token * kRowStride, x.first + (token * x.token_stride + run * kRunColumns), kRowBytes, barrier);
    }
  }
};

// The next two apply an RMS norm to op.x, which is no wider than a round. A warp reads only its own run, and the block
// adds up the squares. For up to eight tokens that is quicker than a kernel which does it once for all blocks.
struct NormedInputs {
  static constexpr bool kRounds = false;
  static constexpr int shared_bytes(int) { return kRoundColumns * sizeof(float); }

  float* gains;
  bool idle;

  __device__ __forceinline__ NormedInputs(const Linear& op, int warp, void* shared)
      : gains(static_cast<float*>(shared) + warp * kRunColumns), idle(warp * kRunColumns >= op.width) {
    store(gains + threadIdx.x % 32 * 8, idle ? Floats{} : load<Floats>(op.norm.weight + 8 * threadIdx.x));
    __syncwarp();
  }

  template <class Product>
  __device__ __forceinline__ void start(const Linear& op, const Grouped&, int run, Product& product) {
    __shared__ float4 squares[8][kStreamWarps / 4];
    const int token = threadIdx.x % 32 / 4, quarter = threadIdx.x % 4;
    const float* row = static_cast<const float*>(op.x) + min(token, op.tokens - 1) * op.width;
    Floats values[kRunGroups];
#pragma unroll
    for (int group = 0; group < kRunGroups; ++group) {
      values[group] = load<Floats>(row + run * kRunColumns + group * kGroup + quarter * 8);
    }
    float sums[4] = {};
#pragma unroll
    for (int group = 0; group < kRunGroups; ++group) {
      const Floats gain = load<Floats>(gains + group * kGroup + quarter * 8);
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        sums[i % 4] += values[group].at[i] * values[group].at[i];
        values[group].at[i] *= gain.at[i];
      }
    }
    const float sum = lanes_sum<4>(sums[0] + sums[1] + (sums[2] + sums[3])), share = __fdividef(1, op.width);
    if (quarter == 0) reinterpret_cast<float*>(squares[token])[threadIdx.x / 32] = idle ? 0 : sum;
    __syncthreads();
    const float4 some = squares[token][quarter];
    const float scale = rsqrtf(lanes_sum<4>(some.x + some.y + (some.z + some.w)) * share + op.norm.eps);
#pragma unroll
    for (int group = 0; group < kRunGroups; ++group) {
#pragma unroll
      for (int i = 0; i < 8; ++i) values[group].at[i] *= scale;
      product.inputs[group][0] = narrowed(values[group]);
    }
  }
};

// For one token, whose run the lanes share out.
struct NormedInput {
  static constexpr bool kRounds = false;
  static constexpr int shared_bytes(int) { return kRoundColumns * sizeof(Real); }

  Real* normed;
  Floats gains;

  __device__ __forceinline__ NormedInput(const Linear& op, int warp, void* shared)
      : normed(static_cast<Real*>(shared) + warp * kRunColumns), gains(own_part(op.norm.weight, op.width)) {}

  template <class Product>
  __device__ __forceinline__ void start(const Linear& op, const Grouped&, int, Product& product) {
    __shared__ float squares[kStreamWarps];
    Floats values = own_part(static_cast<const float*>(op.x), op.width);
    float sum = 0;
#pragma unroll
    for (int i = 0; i < 8; ++i) sum += values.at[i] * values.at[i];
    squares[threadIdx.x / 32] = lanes_sum<32>(sum);
    const float share = __fdividef(1, op.width);
    __syncthreads();
    const float scale = rsqrtf(lanes_sum<kStreamWarps>(squares[threadIdx.x % kStreamWarps]) * share + op.norm.eps);
#pragma unroll
    for (int i = 0; i < 8; ++i) values.at[i] *= scale * gains.at[i];
    store(normed + threadIdx.x % 32 * 8, narrowed(values));
    __syncwarp();
    product.read_inputs({normed, 0, kGroup}, 1);
  }

 private:
  static __device__ __forceinline__ Floats own_part(const float* row, int width) {
    return 8 * threadIdx.x < width ? load<Floats>(row + 8 * threadIdx.x) : Floats{};
  }
};

}  // namespace llmc
