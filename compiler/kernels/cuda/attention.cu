// Appends the step's keys and values to the cache, and dispatches each sequence to decode or prefill attention.
#include "attention.cuh"

namespace llmc::LLMC_STACK {
namespace {

constexpr int kThreads = 256, kBlockParts = kThreads / kPageTokens;

// A warp has 16 tokens and two parts. So it reads whole sectors, and fills whole ones of the transposed values.
__global__ void append(const __grid_constant__ Attention op) {
  pdl_launch_dependents();
  const int token = blockIdx.x * kPageTokens + threadIdx.x / 2 % kPageTokens;
  const int i = blockIdx.y * kBlockParts + threadIdx.x / 32 * 2 + threadIdx.x % 2;
  const int slot = token < op.batch.tokens ? op.batch.slots[token] : -1;
  const int kv_head = i / (2 * kParts), part = i % kParts;
  const bool key = i / kParts % 2 == 0;
  pdl_wait();
  if (slot < 0 || kv_head >= op.kv_heads) return;
  write_cache(op, slot, kv_head, key, part, head_part(op, token, cached_head(op, kv_head, key), part));
}

}  // namespace

void attention(const Attention& op, Scratch scratch) {
  const int group = op.heads / op.kv_heads;
  // A pure decode step, or a few tokens of one sequence, needs no separate append: the blocks that attend do it.
  const int each = op.batch.tokens == op.batch.sequences ? 1 : op.batch.tokens;
  if ((each == 1 || op.batch.sequences == 1) && each * group <= kDecodeRows) return attention_decode(op, true, scratch);
  launch<append>(dim3(ceil_div(op.batch.tokens, kPageTokens), ceil_div(op.kv_heads * 2 * kParts, kBlockParts)),
                 kThreads, 0, op);
  attention_decode(op, false, scratch);
  if (op.batch.tokens * group > kDecodeRows) attention_prefill(op);
}

}  // namespace llmc::LLMC_STACK
