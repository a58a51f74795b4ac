// Appends the step's keys and values to the cache, and dispatches each sequence to decode or prefill attention.
#include "attention.cuh"

namespace llmc::LLMC_STACK {
namespace {

constexpr int kBlockParts = kParts > 8 ? 16 : kParts, kThreads = kPageTokens * kBlockParts;

// blockIdx is (16 tokens, key or value of a KV head). A warp has all the tokens and two parts at a time. So it reads
// whole sectors, and fills whole ones of the transposed values.
__global__ void append(const __grid_constant__ Attention op) {
  __shared__ float scales[kPageTokens];
  pdl_launch_dependents();
  const int first_token = blockIdx.x * kPageTokens, own = threadIdx.x / 2 % kPageTokens, token = first_token + own;
  const int slot = token < op.batch.tokens ? op.batch.slots[token] : -1;
  const bool key = blockIdx.y % kPageHalves == 0;
  const int kv_head = blockIdx.y / kPageHalves, head = cached_head(op, kv_head, key);
  pdl_wait();
  float scale = 0;
  if (is_normed(op, head)) {
    const int normed = threadIdx.x / kBlockParts;
    scale = inverse_rms<kBlockParts>(op, min(first_token + normed, op.batch.tokens - 1), head);
    if (threadIdx.x % kBlockParts == 0) scales[normed] = scale;
    __syncthreads();
    scale = scales[own];
  }
  if (slot < 0) return;
  for (int part = threadIdx.x / 32 * 2 + threadIdx.x % 2; part < kParts; part += kBlockParts) {
    write_cache(op, slot, kv_head, key, part, head_part(op, token, head, part, scale));
  }
}

}  // namespace

void attention(const Attention& op, Scratch scratch) {
  const int group = op.heads / op.kv_heads;
  // A pure decode step, or a few tokens of one sequence, needs no separate append: the blocks that attend do it.
  const int each = op.batch.tokens == op.batch.sequences ? 1 : op.batch.tokens;
  const bool appends = op.kv_source != kCached;
  if ((each == 1 || op.batch.sequences == 1) && each * group <= kDecodeRows)
    return attention_decode(op, appends, scratch);
  if (appends) launch<append>(dim3(ceil_div(op.batch.tokens, kPageTokens), op.kv_heads * kPageHalves), kThreads, 0, op);
  attention_decode(op, false, scratch);
  if (op.batch.tokens * group > kDecodeRows) attention_prefill(op, scratch);
}

}  // namespace llmc::LLMC_STACK
