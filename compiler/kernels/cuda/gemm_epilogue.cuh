// The epilogues of Hopper's persistent GEMM. No WGMMA runs meanwhile, so the common cases have paths of their own.
// Each consumer warp has its strip's accumulators, and a buffer of kEpilogueBytes in shared memory.
#pragma once

#include "gemm.cuh"
#include "pipeline.cuh"

namespace llmc {

constexpr int kEpilogueTokens = 32;  // transposed at a time
constexpr int kEpilogueBytes = kEpilogueTokens * sizeof(TransposedToken);

// A warpgroup rounds the first `Bands` of each warp's bands, and writes them. Stores of less than a cache line are
// slow, so the four warps first put each token's outputs side by side, in their four `buffers`.
template <int Bands, int Groups>
__device__ __forceinline__ void store_bands(const Linear& op, const float (&acc)[2][Groups][4], int first_token,
                                            int first_output, int warp, unsigned buffers) {
  constexpr int kOutputs = 4 * Bands * kBandRows, kTokenBytes = kOutputs * sizeof(Real) + 16;  // padded, for the banks
  constexpr int kRoundGroups = Groups * Bands > 16 ? Groups / 2 : Groups;
  static_assert(8 * kRoundGroups * kTokenBytes <= 4 * kEpilogueBytes);
  const int lane = threadIdx.x % 32, thread = threadIdx.x % kWarpgroupThreads, barrier = 1 + warp / 4;
  const unsigned own = buffers + (lane / 16 * 8 + lane % 8) * kTokenBytes + (warp % 4 * Bands * 2 + lane / 8 % 2) * 16;
  const int outputs = min(kOutputs, op.outputs - first_output);
#pragma unroll
  for (int first = 0; first < Groups; first += kRoundGroups) {
    named_barrier_sync(barrier, kWarpgroupThreads);  // the buffers have been read
#pragma unroll
    for (int i = 0; i < Bands * kRoundGroups / 2; ++i) {
      const int band = i % Bands, group = i / Bands * 2;
      unsigned pairs[4];
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const float* two = acc[band][first + group + j / 2] + j % 2 * 2;
        pairs[j] = bits_as<unsigned>(pair_of(two[0], two[1]));
      }
      asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1,%2,%3,%4};"
                   :
                   : "r"(own + 8 * group * kTokenBytes + band * 32), "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]),
                     "r"(pairs[3])
                   : "memory");
    }
    named_barrier_sync(barrier, kWarpgroupThreads);
    constexpr int kLanes = kOutputs / 8, kAtOnce = kWarpgroupThreads / kLanes;
    const int token = first_token + 8 * first + thread / kLanes, piece = thread % kLanes;
    const int tokens = 8 * piece < outputs ? op.tokens - token : 0;
    if (Bands == 1 && in_wgmma_order(op, op.private_out)) {  // the outputs are a column tile, with a band for each t
      Real* const to = static_cast<Real*>(op.out) + wgmma_offset(op.tokens, token, first_output + 2 * piece);
#pragma unroll
      for (int i = 0; i < 8 * kRoundGroups; i += kAtOnce) {
        Eight eight;
#pragma unroll
        for (int t = 0; t < 4; ++t) {
          eight.pair[t] = in_shared<Pair>(buffers + (thread / kLanes + i) * kTokenBytes + 32 * t + 4 * piece);
        }
        if (i < tokens) store(to + i * kColumnTile, eight);
      }
      continue;
    }
    Real* const to = static_cast<Real*>(op.out) + int64_t(token) * op.outputs + first_output + 8 * piece;
#pragma unroll
    for (int i = 0; i < 8 * kRoundGroups; i += kAtOnce) {
      const Eight eight = load<Eight>(&in_shared<Eight>(buffers + (thread / kLanes + i) * kTokenBytes + 16 * piece));
      if (i < tokens) store(to + int64_t(i) * op.outputs, eight);
    }
  }
}

// Whether write_from_registers() can take the place of write_strip().
__device__ __forceinline__ bool writes_from_registers(const Linear& op) {
  const bool activation = op.gated ? op.activation == kSilu || op.activation == kGeluTanh : op.activation == kIdentity;
  return activation && !op.float_out && !op.added;
}

// By every consumer warp, also one whose strip is beyond the matrix. A lane has both the gate and the up projection of
// its outputs, so only the rounded results need transposing. `buffers` is the address of warp 0's.
template <int Groups>
__device__ __forceinline__ void write_from_registers(const Linear& op, float (&acc)[2][Groups][4], int first_strip,
                                                     int first_token, int warp, unsigned buffers) {
  if (op.bias && (first_strip + warp) * kStripRows < op.weight.rows) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float bias = op.bias[(first_strip + warp) * kStripRows + 8 * i + threadIdx.x % 32 / 4];
#pragma unroll
      for (int j = 0; j < 2 * Groups; ++j) acc[i / 2][j / 2][i % 2 * 2 + j % 2] += bias;
    }
  }
  const int first_row = (first_strip + warp / 4 * 4) * kStripRows;
  buffers += warp / 4 * 4 * kEpilogueBytes;
  if (!op.gated) return store_bands<2>(op, acc, first_token, first_row, warp, buffers);
  // Either activation is x / (1 + 2^(x * (linear + cubic * x * x))).
  const float linear = -1.4426950409f * (op.activation == kSilu ? 1 : 1.5957691216f);
  const float cubic = op.activation == kSilu ? 0 : 0.044715f * linear;
#pragma unroll
  for (int i = 0; i < 4 * Groups; ++i) {
    float &x = acc[0][i / 4][i % 4], power, sigmoid;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x * (linear + cubic * x * x)));
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(sigmoid) : "f"(1 + power));
    x = x * sigmoid * acc[1][i / 4][i % 4];
  }
  store_bands<1>(op, acc, first_token, first_row / 2, warp, buffers);
}

// As write_strip(), for the common case of a residual with no gate. It issues all its loads before any store.
__device__ __forceinline__ void add_to_residual(const Linear& op, int strip, int first_token,
                                                const TransposedToken* transposed) {
  const int lane = threadIdx.x % 32, row = lane % 8 * 4, output = strip * kStripRows + row;
  if (output >= op.outputs) return;
  const float4 bias = op.bias ? load<float4>(op.bias + output) : float4{};
  float4 residuals[kEpilogueTokens / 4];
#pragma unroll
  for (int i = 0; i < kEpilogueTokens / 4; ++i) {
    residuals[i] =
        load<float4>(op.residual + int64_t(min(first_token + 4 * i + lane / 8, op.tokens - 1)) * op.outputs + output);
  }
#pragma unroll
  for (int i = 0; i < kEpilogueTokens / 4; ++i) {
    const int token = first_token + 4 * i + lane / 8;
    const float4 sum = load<float4>(&transposed[4 * i + lane / 8][row]), old = residuals[i];
    const float4 out{sum.x + bias.x + old.x, sum.y + bias.y + old.y, sum.z + bias.z + old.z, sum.w + bias.w + old.w};
    if (token < op.tokens) store(static_cast<float*>(op.out) + int64_t(token) * op.outputs + output, out);
  }
}

// Any case, through a transposition of the sums. `partial` is as in write_strip().
template <int Groups>
__device__ __forceinline__ void write_transposed(const Linear& op, const float (&acc)[2][Groups][4], int strip,
                                                 int first_token, unsigned buffer, bool plain_residual,
                                                 float* partial) {
  TransposedToken* const transposed = &in_shared<TransposedToken>(buffer);
#pragma unroll 1
  for (int first = 0; first < min(8 * Groups, op.tokens - first_token); first += kEpilogueTokens) {
#pragma unroll
    for (int i = 0; i < 8 * Groups; i += kEpilogueTokens) {  // registers cannot be indexed at run time
      if (i == first) transpose<kEpilogueTokens / 8>(acc, i / 8, transposed);
    }
    __syncwarp();
    if (plain_residual) {
      add_to_residual(op, strip, first_token + first, transposed);
    } else {
      write_strip<1>(op, strip, first_token + first, kEpilogueTokens, transposed, partial);
    }
    __syncwarp();
  }
}

}  // namespace llmc
