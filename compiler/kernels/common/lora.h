// Where one matrix's part of a LoRA adapter lies. LORA in ../signatures.py has the layout.
#pragma once

#include "backend.h"

namespace llmc {

struct LoraBlock {
  int columns, ranks;  // of A, which has the ranks of all segments
  const char *a, *b;
  const uint8_t* segment;  // of each kLoraRows rows
  const char* end;

#ifdef __CUDACC__
  __device__ __forceinline__
#endif
  LoraBlock(const Linear& op, int slot)
      : columns(round_up(op.width, kColumnTile)),
        ranks(op.lora.segments * op.lora.rank),
        a(op.lora.weights + (int64_t(slot) * op.lora.slot_lines + op.lora.line) * kLoraLine),
        b(a + int64_t(ranks) * columns * kStoredBytes),
        segment(reinterpret_cast<const uint8_t*>(b + int64_t(op.weight.rows) * op.lora.rank * kStoredBytes)),
        end(reinterpret_cast<const char*>(segment) + round_up(op.weight.rows / kLoraRows, kLoraLine)) {
  }
};

// Computes the adapters' term into scratch memory. What is left to do is the same product with that term `added`, and
// with any norm already applied.
Linear with_lora_term(const Linear& op, Scratch& scratch);

}  // namespace llmc
