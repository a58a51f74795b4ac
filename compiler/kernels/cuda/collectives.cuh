// What other sources need of NCCL.
#pragma once

#include <cstdint>

namespace llmc {

enum NcclType : int { kNcclBytes = 1, kNcclFloat16 = 6, kNcclFloat32 = 7, kNcclBfloat16 = 9 };  // from nccl.h

// `out` may be `terms`.
void sum_over_ranks(const void* terms, void* out, int64_t count, NcclType type);

}  // namespace llmc
