// The sum over the ranks. For a large step it sends the blocks' results in 16 bits, which halves the bytes. The
// residual stream needs its 32, so it is taken out of rank 0's term first, and every rank adds its own copy afterwards.
#include "collectives.cuh"
#include "numbers.cuh"

namespace llmc {
namespace {

constexpr int kThreads = 256;
constexpr int64_t kMinNarrowed = 1 << 18;              // values; fewer take about as long to send either way
constexpr float kHeadroom = LLMC_DTYPE == 1 ? 16 : 1;  // a block's result may exceed float16's range

// A thread has eight values. `residual` may be null.
__global__ void narrow(const float* x, const float* residual, int64_t count, Real* out) {
  pdl_launch_dependents();
  pdl_wait();
  const int64_t at = 8 * (int64_t(blockIdx.x) * kThreads + threadIdx.x);
  if (at >= count) return;
  Floats values = load<Floats>(x + at);
  const Floats added = residual ? load<Floats>(residual + at) : Floats{};
#pragma unroll
  for (int i = 0; i < 8; ++i) values.at[i] = (values.at[i] - added.at[i]) / kHeadroom;
  store(out + at, narrowed(values));
}

__global__ void widen(const Real* sums, const float* residual, int64_t count, float* out) {
  pdl_launch_dependents();
  pdl_wait();
  const int64_t at = 8 * (int64_t(blockIdx.x) * kThreads + threadIdx.x);
  if (at >= count) return;
  Floats values = load<Floats>(residual + at);
  const Floats added = load_floats(sums + at);
#pragma unroll
  for (int i = 0; i < 8; ++i) values.at[i] += added.at[i] * kHeadroom;
  store(out + at, values);
}

}  // namespace

void all_reduce(const AllReduce& op, Scratch scratch) {
  const int64_t count = int64_t(op.rows) * op.width;
  if (LLMC_DTYPE == 0 || !op.residual || count < kMinNarrowed) return sum_over_ranks(op.x, op.out, count, kNcclFloat32);
  Real* const terms = scratch.take<Real>(count);
  const int blocks = ceil_div(count, 8 * kThreads);
  launch<narrow>(blocks, kThreads, 0, op.x, this_rank == 0 ? op.residual : nullptr, count, terms);
  sum_over_ranks(terms, terms, count, LLMC_DTYPE == 1 ? kNcclFloat16 : kNcclBfloat16);
  launch<widen>(blocks, kThreads, 0, terms, op.residual, count, op.out);
}

}  // namespace llmc
