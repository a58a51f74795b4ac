// The policies by which a warp of the TMA GEMV loads the inputs of its slices.
//
// Each is constructed before pdl_wait(), and owns shared_bytes() of shared memory. For each slice, start() begins the
// load. With kRounds, finish() completes it, and is told the warp's next slice, or -1 after the last.
//
// Every block reads all the inputs, and L2 takes about as long for half a line as for a whole one. So inputs are read
// in whole lines where their layout allows.
#pragma once

#include "tma.cuh"
#include "linear.cuh"
#include "gemv_tma_mma.cuh"

namespace llmc {

constexpr int kTmaWarps = 16, kRoundColumns = kTmaWarps * kSliceColumns;

// Straight from global memory. Without Rounds, a warp has a single slice.
template <bool Rounds>
struct DirectInputs {
  static constexpr bool kRounds = Rounds;
  static constexpr int shared_bytes(int) { return 0; }

  __device__ __forceinline__ DirectInputs(const Linear&, int, void*) {}

  template <class Mma>
  __device__ __forceinline__ void start(const Linear& op, const Grouped& x, int slice, Mma& warp_mma) {
    warp_mma.read_inputs({x.first + slice * kSliceGroups * x.group_stride, x.token_stride, x.group_stride}, op.tokens);
  }
  template <class Mma>
  __device__ __forceinline__ void finish(const Linear&, const Grouped&, int, Mma&) {}
};

// Row-major inputs by TMA, which reads whole lines and can run a round ahead.
struct TmaInputs {
  static constexpr bool kRounds = true;
  static constexpr int kRowBytes = kSliceColumns * sizeof(Real);
  static constexpr int kRowStride = kRowBytes + 64;  // so that neighbouring tokens use other banks
  static constexpr int shared_bytes(int tokens) { return kTmaWarps * tokens * kRowStride; }

  unsigned rows, barrier;
  int parity = 0;
  bool requested = false;

  __device__ __forceinline__ TmaInputs(const Linear& op, int warp, void* shared) {
    __shared__ uint64_t mbarriers[kTmaWarps];
    rows = __cvta_generic_to_shared(shared) + warp * op.tokens * kRowStride;
    barrier = __cvta_generic_to_shared(mbarriers + warp);
    if (elect_one()) mbarrier_init(barrier);
    __syncwarp();
  }

  template <class Mma>
  __device__ __forceinline__ void start(const Linear& op, const Grouped& x, int slice, Mma&) {
    if (!requested) request(op, x, slice);
    requested = true;
  }
  template <class Mma>
  __device__ __forceinline__ void finish(const Linear& op, const Grouped& x, int next_slice, Mma& warp_mma) {
    mbarrier_wait(barrier, parity);
    parity ^= 1;
    warp_mma.read_inputs({&in_shared<Real>(rows), kRowStride / sizeof(Real), kGroup}, op.tokens);
    if (next_slice < 0) return;
    fence_proxy_async();
    __syncwarp();
    request(op, x, next_slice);
  }

 private:
  __device__ __forceinline__ void request(const Linear& op, const Grouped& x, int slice) const {
    if (!elect_one()) return;
    mbarrier_expect_tx(barrier, op.tokens * kRowBytes);
    for (int token = 0; token < op.tokens; ++token) {
      tma_load(rows + token * kRowStride, x.first + (token * x.token_stride + slice * kSliceColumns), kRowBytes,
               barrier);
    }
  }
};

// This and NormedToken fuse an RMS norm of op.x, which is no wider than a round. A warp reads only its own slice, and
// the block adds up the squares. For up to eight tokens that is faster than a separate norm kernel.
struct NormedInputs {
  static constexpr bool kRounds = false;
  static constexpr int shared_bytes(int) { return kRoundColumns * sizeof(float); }

  float* gamma;
  bool idle;

  __device__ __forceinline__ NormedInputs(const Linear& op, int warp, void* shared)
      : gamma(static_cast<float*>(shared) + warp * kSliceColumns), idle(warp * kSliceColumns >= op.width) {
    store(gamma + threadIdx.x % 32 * 8, idle ? Floats{} : load<Floats>(op.norm.weight + 8 * threadIdx.x));
    __syncwarp();
  }

  template <class Mma>
  __device__ __forceinline__ void start(const Linear& op, const Grouped&, int slice, Mma& warp_mma) {
    __shared__ float4 squares[8][kTmaWarps / 4];
    const int token = threadIdx.x % 32 / 4, quarter = threadIdx.x % 4, first = Mma::first_input(kGroup);
    const float* row = static_cast<const float*>(op.x) + min(token, op.tokens - 1) * op.width;
    Floats values[kSliceGroups];
#pragma unroll
    for (int group = 0; group < kSliceGroups; ++group) {
      values[group] = load<Floats>(row + slice * kSliceColumns + Mma::input_after(group, kGroup) + first);
    }
    float sums[4] = {};
#pragma unroll
    for (int group = 0; group < kSliceGroups; ++group) {
      const Floats weight = load<Floats>(gamma + Mma::input_after(group, kGroup) + first);
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        sums[i % 4] += values[group].at[i] * values[group].at[i];
        values[group].at[i] *= weight.at[i];
      }
    }
    const float sum = warp_sum<4>(sums[0] + sums[1] + (sums[2] + sums[3])), share = __fdividef(1, op.width);
    if (quarter == 0) reinterpret_cast<float*>(squares[token])[threadIdx.x / 32] = idle ? 0 : sum;
    __syncthreads();
    const float4 some = squares[token][quarter];
    const float scale = rsqrtf(warp_sum<4>(some.x + some.y + (some.z + some.w)) * share + op.norm.eps);
#pragma unroll
    for (int group = 0; group < kSliceGroups; ++group) {
#pragma unroll
      for (int i = 0; i < 8; ++i) values[group].at[i] *= scale;
      warp_mma.inputs[group][0] = narrowed(values[group]);
    }
  }
};

// For one token, whose slice is spread over all 32 lanes.
struct NormedToken {
  static constexpr bool kRounds = false;
  static constexpr int shared_bytes(int) { return kRoundColumns * sizeof(Real); }

  Real* normed;
  Floats gamma;

  __device__ __forceinline__ NormedToken(const Linear& op, int warp, void* shared)
      : normed(static_cast<Real*>(shared) + warp * kSliceColumns), gamma(own_part(op.norm.weight, op.width)) {}

  template <class Mma>
  __device__ __forceinline__ void start(const Linear& op, const Grouped&, int, Mma& warp_mma) {
    __shared__ float squares[kTmaWarps];
    Floats values = own_part(static_cast<const float*>(op.x), op.width);
    float sum = 0;
#pragma unroll
    for (int i = 0; i < 8; ++i) sum += values.at[i] * values.at[i];
    squares[threadIdx.x / 32] = warp_sum<32>(sum);
    const float share = __fdividef(1, op.width);
    __syncthreads();
    const float scale = rsqrtf(warp_sum<kTmaWarps>(squares[threadIdx.x % kTmaWarps]) * share + op.norm.eps);
#pragma unroll
    for (int i = 0; i < 8; ++i) values.at[i] *= scale * gamma.at[i];
    store(normed + threadIdx.x % 32 * 8, narrowed(values));
    __syncwarp();
    warp_mma.read_inputs({normed, 0, kGroup}, 1);
  }

 private:
  static __device__ __forceinline__ Floats own_part(const float* row, int width) {
    return 8 * threadIdx.x < width ? load<Floats>(row + 8 * threadIdx.x) : Floats{};
  }
};

}  // namespace llmc
