// Chooses how to multiply, by the number of tokens.
#include "cublas.cuh"
#include "linear.cuh"

namespace llmc {
namespace {

constexpr int kThreads = 512;
constexpr int kOwnTokens =
    kWarpgroups ? 1024 : 256;  // beyond this, expanding a quantized matrix for cuBLAS is worth its cost
constexpr Order kWideOrder = kWarpgroups ? Order::kWarpgroups : Order::kRows;

template <Order Into>
__global__ void prepare_rows(Linear op, Real* out) {
  pdl_launch_dependents();
  const Floats gains = first_gains(op.norm, op.width);
  pdl_wait();
  prepare_input<Into>(op, blockIdx.x, gains, out);
}

bool ready_as_rows(const Linear& op) { return !op.norm.weight && !op.permutation && op.width == op.weight.columns; }

template <Order Into = Order::kRows>
const Real* prepared(const Linear& op, Scratch& scratch) {
  if (Into == Order::kRows && ready_as_rows(op)) return static_cast<const Real*>(op.x);
  Real* x = scratch.take<Real>(int64_t(op.tokens) * op.weight.columns);
  launch<prepare_rows<Into>>(op.tokens, op.tokens > sm_count ? kThreads / 2 : kThreads, 0, op, x);
  return x;
}

// A thread has eight outputs of token blockIdx.x.
template <class Sum>
__global__ void finish_rows(Linear op, const Sum* sums, int parts) {
  pdl_launch_dependents();
  pdl_wait();
  const int output = 8 * (blockIdx.y * blockDim.x + threadIdx.x), row = row_of(op, output);
  if (output >= op.outputs) return;
  Floats value{}, other{};
#pragma unroll 4
  for (int part = 0; part < parts; ++part) {
    const Sum* from = sums + (int64_t(part) * op.tokens + blockIdx.x) * op.weight.rows + row;
    const Floats first = load_floats(from), second = op.gated ? load_floats(from + kBandRows) : Floats{};
#pragma unroll
    for (int i = 0; i < 8; ++i) value.at[i] += first.at[i], other.at[i] += second.at[i];
  }
  write_eight(op, blockIdx.x, output, value, other);
}

template <class Sum>
void finish(const Linear& op, const Sum* sums, int parts) {
  launch<finish_rows<Sum>>(dim3(op.tokens, ceil_div(op.outputs, 8 * 128)), 128, 0, op, sums, parts);
}

template <class Sum>
void cublas_product(const Linear& op, const Real* x, Scratch scratch) {
  const Matrix& matrix = op.weight;
  Real* weights = reinterpret_cast<Real*>(matrix.data);
  if (matrix.bits) expand(matrix, weights = scratch.take<Real>(int64_t(matrix.rows) * matrix.columns));
  const bool direct = !op.bias && !op.residual && !op.gated && op.activation == kIdentity;
  Sum* sums = direct ? static_cast<Sum*>(op.out) : scratch.take<Sum>(int64_t(op.tokens) * matrix.rows);
  gemm(x, weights, op.tokens, direct ? op.outputs : matrix.rows, matrix.columns, sums, sizeof(Sum) == 4, scratch);
  if (!direct) finish(op, sums, 1);
}

}  // namespace

void finish_outputs(const Linear& op, const float* sums, int parts) { finish(op, sums, parts); }

void linear(const Linear& op, Scratch scratch) {
  if (op.tokens <= kNarrowTokens) {
    if constexpr (kWarpgroups) {
      if (streams(op)) {
        if (stream_norms(op)) return stream_product(op, {});
        if (ready_as_rows(op)) return stream_product(op, {static_cast<const Real*>(op.x), op.width, kGroup});
        return stream_product(op, {prepared<Order::kGroups>(op, scratch), kGroup, kGroup * op.tokens});
      }
    }
    const bool staged = op.tokens <= kStagedTokens && op.tokens * op.weight.columns * sizeof(Real) <= kStagedBytes;
    return narrow_product(op, staged ? nullptr : prepared(op, scratch));
  }
  const bool wide = !has_cublas() || (op.weight.bits && op.tokens <= kOwnTokens);
  const Real* x = wide ? prepared<kWideOrder>(op, scratch) : prepared(op, scratch);
  if (wide) return wide_product(op, x, scratch);
  op.float_out ? cublas_product<float>(op, x, scratch) : cublas_product<Real>(op, x, scratch);
}

}  // namespace llmc
