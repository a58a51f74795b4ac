// Dispatches linear() to a GEMV, a GEMM or cuBLAS, and has the unfused prologue and epilogue kernels.
#include "cublas.cuh"
#include "gemm_scheduler.cuh"
#include "linear.cuh"
#include "lora.h"

namespace llmc {
namespace {

constexpr int kThreads = 512;
constexpr int kMaxGemmTokens = 256;  // without WGMMA, dequantizing the matrix for cuBLAS is faster beyond this

template <Order Into>
__global__ void prepare_input_kernel(Linear op, Real* out) {
  pdl_launch_dependents();
  const Floats gamma = first_gamma(op.norm, op.width);
  pdl_wait();
  prepare_input<Into>(op, blockIdx.x, gamma, out);
}

bool ready_as_rows(const Linear& op) { return !op.norm.weight && !op.permutation && op.width == op.weight.columns; }

template <Order Into = Order::kRows>
const Real* prepared(const Linear& op, Scratch& scratch) {
  if (Into == Order::kRows ? ready_as_rows(op) : in_wgmma_order(op, op.private_x))
    return static_cast<const Real*>(op.x);
  Real* x = scratch.take<Real>(int64_t(op.tokens) * op.weight.columns);
  const int threads = op.tokens > sm_count ? kThreads / 2 : kThreads;
  const int blocks_per_token = Into == Order::kWgmma && !op.norm.weight ? ceil_div(op.weight.columns, 8 * threads) : 1;
  launch<prepare_input_kernel<Into>>(dim3(op.tokens, blocks_per_token), threads, 0, op, x);
  return x;
}

// A thread has eight outputs of token blockIdx.x.
template <class Sum>
__global__ void epilogue_kernel(Linear op, const Sum* sums, int splits) {
  pdl_launch_dependents();
  pdl_wait();
  const int output = 8 * (blockIdx.y * blockDim.x + threadIdx.x), row = row_of(op, output);
  if (output >= op.outputs) return;
  Floats value{}, other{};
#pragma unroll 4
  for (int split = 0; split < splits; ++split) {
    const Sum* from = sums + (int64_t(split) * op.tokens + blockIdx.x) * op.weight.rows + row;
    const Floats first = load_floats(from), second = op.gated ? load_floats(from + kBandRows) : Floats{};
#pragma unroll
    for (int i = 0; i < 8; ++i) value.at[i] += first.at[i], other.at[i] += second.at[i];
  }
  epilogue_eight(op, blockIdx.x, output, value, other);
}

template <class Sum>
void epilogue(const Linear& op, const Sum* sums, int splits) {
  launch<epilogue_kernel<Sum>>(dim3(op.tokens, ceil_div(op.outputs, 8 * 128)), 128, 0, op, sums, splits);
}

template <class Sum>
void linear_cublas(const Linear& op, const Real* x, Scratch scratch) {
  const Matrix& matrix = op.weight;
  Real* weights = reinterpret_cast<Real*>(matrix.data);
  if (matrix.bits) dequantize(matrix, weights = scratch.take<Real>(int64_t(matrix.rows) * matrix.columns));
  const bool direct = !op.bias && !op.added && !op.residual && !op.gated && op.activation == kIdentity;
  Sum* sums = direct ? static_cast<Sum*>(op.out) : scratch.take<Sum>(int64_t(op.tokens) * matrix.rows);
  cublas_gemm(x, weights, op.tokens, direct ? op.outputs : matrix.rows, matrix.columns, sums, sizeof(Sum) == 4,
              scratch);
  if (!direct) epilogue(op, sums, 1);
}

#if LLMC_WGMMA
// The crossover was measured on Hopper, at hidden sizes from 896 to 4,096.
bool prefers_gemm_tma(const Linear& op) {
  if (!gemm_tma_supports(op)) return false;
  // gemm() has smaller tiles, and starts sooner. That wins unless there are rows for a quarter of the SMs.
  return op.tokens > 32 || ceil_div(op.weight.rows, kScheduledRows) >= sm_count / 4;
}
#endif

}  // namespace

void split_k_reduce(const Linear& op, const float* sums, int splits) { epilogue(op, sums, splits); }

void linear(const Linear& op, Scratch scratch) {
  if (op.lora.slots) {
    const Linear rest = with_lora_term(op, scratch);
    return linear(rest, scratch);
  }
  if (op.tokens <= kGemvTokens) {
    if constexpr (kWgmma) {
      if (gemv_tma_supports(op)) {
        if (gemv_tma_fuses_norm(op)) return gemv_tma(op, {});
        if (ready_as_rows(op)) return gemv_tma(op, {static_cast<const Real*>(op.x), op.width, kGroup});
        return gemv_tma(op, {prepared<Order::kGroups>(op, scratch), kGroup, kGroup * op.tokens});
      }
    }
    const bool staged = op.tokens <= kStagedTokens && op.tokens * op.weight.columns * sizeof(Real) <= kStagedBytes;
    return gemv(op, staged ? nullptr : prepared(op, scratch));
  }
#if LLMC_WGMMA
  if (op.int8_copy && op.tokens >= kMinInt8Tokens) return linear_w8a8(op, scratch);
  if (prefers_gemm_tma(op)) return gemm_tma(op, prepared<Order::kWgmma>(op, scratch), scratch);
#endif
  const bool own_gemm = !has_cublas() || (op.weight.bits && (kWgmma || op.tokens <= kMaxGemmTokens));
  const Real* x = own_gemm ? prepared<kGemmOrder>(op, scratch) : prepared(op, scratch);
  if (own_gemm) return gemm(op, x, scratch);
  op.float_out ? linear_cublas<float>(op, x, scratch) : linear_cublas<Real>(op, x, scratch);
}

}  // namespace llmc
