// A mixture of experts for any number of tokens: route, two grouped GEMMs, and combine.
//
// No size depends on the routing, so a CUDA graph can hold it all. Nothing is sorted or moved either: routing lists
// each expert's pairs, and the GEMMs gather their inputs by those lists. The order of a list changes no result.
#include "experts.cuh"

namespace llmc {
namespace {

constexpr int kWarps = 8, kThreads = 32 * kWarps;
constexpr int kMaxGemvPairs = 8;  // to an expert, on average
// The experts' results wait in 16 bits until they are combined. Scaled by this, they fit float16 up to 4 million.
constexpr float kResultScale = 1.f / 64;

// Zero between calls: combine_kernel sees to that, which saves a launch.
__device__ int pair_counts[kMaxExperts];

// The first blocks route, a warp to a token. Any further ones prepare an input each.
template <Order Into>
__global__ void __launch_bounds__(kThreads)
    route_kernel(const __grid_constant__ Router router, Assignment assignment, Choice* choices, Linear input, Real* x) {
  const int routing_blocks = (input.tokens + kWarps - 1) / kWarps;
  pdl_launch_dependents();
  const Floats gamma = first_gamma(input.norm, input.width);
  pdl_wait();
  if (blockIdx.x >= routing_blocks) return prepare_input<Into>(input, blockIdx.x - routing_blocks, gamma, x);
  const int token = blockIdx.x * kWarps + threadIdx.x / 32, slot = threadIdx.x % 32;
  if (token >= input.tokens) return;
  const Choice choice = route(router, token);
  if (slot >= router.top_k) return;
  const int pair = token * router.top_k + slot;
  choices[pair] = choice;
  assignment.pairs[choice.expert * assignment.tokens + atomicAdd(assignment.counts + choice.expert, 1)] = pair;
}

// Experts with permutations need an input for each pair. A block prepares one.
template <Order Into>
__global__ void __launch_bounds__(kThreads) permute_kernel(Linear input, int top_k, const Choice* choices, Real* x) {
  pdl_launch_dependents();
  const Floats gamma = first_gamma(input.norm, input.width);
  pdl_wait();
  const int pair = blockIdx.x;
  input.x = static_cast<const float*>(input.x) + int64_t(pair / top_k - pair) * input.width;  // row `pair` is its token
  input.tokens = gridDim.x;
  input.permutation += choices[pair].expert * input.weight.columns;
  prepare_input<Into>(input, pair, gamma, x);
}

// A block adds up a token's results, [top_k, up.columns]. Further blocks only prefetch.
__global__ void __launch_bounds__(kThreads)
    combine_kernel(const __grid_constant__ Experts op, const Choice* choices, const Real* results, Partition next) {
  const int token = blockIdx.x, top_k = op.router.top_k;
  pdl_launch_dependents();
  pdl_wait();
  for (int expert = threadIdx.x; token == 0 && expert < op.router.experts; expert += kThreads) pair_counts[expert] = 0;
  for (int column = 8 * threadIdx.x; token < op.tokens && column < op.width; column += 8 * kThreads) {
    const int64_t at = int64_t(token) * op.width + column;
    Floats sum = op.residual ? load<Floats>(op.residual + at) : Floats{};
    const auto add = [&](float weight, const Floats& term) {
#pragma unroll
      for (int i = 0; i < 8; ++i) sum.at[i] += weight * term.at[i];
    };
#pragma unroll 8
    for (int pair = token * top_k; pair < (token + 1) * top_k; ++pair) {
      add(choices[pair].weight / kResultScale, load_floats(results + int64_t(pair) * op.up.columns + column));
    }
    if (op.shared) add(shared_weight(op, token), load<Floats>(op.shared + at));
    store(op.out + at, sum);
  }
  next.prefetch(threadIdx.x / 32, 4 << 10);
}

int* pair_counts_address() {
  void* address = nullptr;
  check(cudaGetSymbolAddress(&address, pair_counts), "routing tokens to experts");
  return static_cast<int*>(address);
}

// `grouped` is grouped_gemv() or grouped_gemm(), which takes its inputs in the order Into.
template <Order Into>
void run(const Experts& op, Scratch scratch, void (*grouped)(const GroupedGemm&)) {
  static int* const counts = pair_counts_address();
  const int top_k = op.router.top_k, pairs = op.tokens * top_k, hidden = op.up.columns;
  const int inner = op.up.rows / op.router.experts >> op.gated;
  const Assignment assignment{counts, scratch.take<int>(op.router.experts * op.tokens), op.router.experts, op.tokens};
  Choice* const choices = scratch.take<Choice>(pairs);
  Real* const activations = scratch.take<Real>(int64_t(pairs) * op.down.columns);
  Real* const results = scratch.take<Real>(int64_t(pairs) * hidden);
  Real* const x = results;  // the inputs have been used by the time that the results come

  const Linear input = input_of(op);
  const int blocks = ceil_div(op.tokens, kWarps) + (op.permutation ? 0 : op.tokens);
  launch<route_kernel<Into>>(blocks, kThreads, 0, op.router, assignment, choices, input, x);
  if (op.permutation) launch<permute_kernel<Into>>(pairs, kThreads, 0, input, top_k, choices, x);
  grouped({assignment, pairs, true, op.up, op.up_bias, x, op.permutation ? 1 : top_k, hidden, activations,
           op.down.columns, 1, op.activation, op.gated, op.limit});
  grouped({assignment, pairs, false, op.down, op.down_bias, activations, 1, inner, results, hidden, kResultScale});
  const Partition next = op.tokens <= kGemvTokens ? partition_after(op) : Partition{};
  launch<combine_kernel>(std::max(op.tokens, next.blocks), kThreads, 0, op, choices, results, next);
}

}  // namespace

void experts(const Experts& op, Scratch scratch) {
  if (experts_fused_supports(op)) return experts_fused(op, scratch);
#if LLMC_WGMMA
  if (op.up.bits && op.down.bits && op.tokens * op.router.top_k <= kMaxGemvPairs * op.router.experts)
    return run<Order::kRows>(op, scratch, grouped_gemv);
#endif
  run<kGemmOrder>(op, scratch, grouped_gemm);
}

}  // namespace llmc
