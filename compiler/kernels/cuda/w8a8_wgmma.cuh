// WGMMA on 8-bit integers. Each N is an instruction of its own, whose accumulators must be spelled out.
#pragma once

#include "wgmma.cuh"

namespace llmc {

#define LLMC_LIST160 LLMC_LIST128 ",%64,%65,%66,%67,%68,%69,%70,%71,%72,%73,%74,%75,%76,%77,%78,%79"
#define LLMC_LIST192 LLMC_LIST160 ",%80,%81,%82,%83,%84,%85,%86,%87,%88,%89,%90,%91,%92,%93,%94,%95"
#define LLMC_LIST224 LLMC_LIST192 ",%96,%97,%98,%99,%100,%101,%102,%103,%104,%105,%106,%107,%108,%109,%110,%111"
#define LLMC_LIST256 LLMC_LIST224 ",%112,%113,%114,%115,%116,%117,%118,%119,%120,%121,%122,%123,%124,%125,%126,%127"
#define LLMC_GROUP(n) "+r"(c[n][0]), "+r"(c[n][1]), "+r"(c[n][2]), "+r"(c[n][3])
#define LLMC_STRIP(n) LLMC_GROUP(n), LLMC_GROUP(n + 1), LLMC_GROUP(n + 2), LLMC_GROUP(n + 3)
#define LLMC_SUMS32 LLMC_STRIP(0)
#define LLMC_SUMS64 LLMC_SUMS32, LLMC_STRIP(4)
#define LLMC_SUMS96 LLMC_SUMS64, LLMC_STRIP(8)
#define LLMC_SUMS128 LLMC_SUMS96, LLMC_STRIP(12)
#define LLMC_SUMS160 LLMC_SUMS128, LLMC_STRIP(16)
#define LLMC_SUMS192 LLMC_SUMS160, LLMC_STRIP(20)
#define LLMC_SUMS224 LLMC_SUMS192, LLMC_STRIP(24)
#define LLMC_SUMS256 LLMC_SUMS224, LLMC_STRIP(28)
#define LLMC_WGMMA_INT8(n, factors, flag)                                                             \
  asm volatile("{ .reg .pred add; setp.ne.b32 add, " flag ", 0; wgmma.mma_async.sync.aligned.m64n" #n \
               "k32.s32.s8.s8 "                                                                       \
               "{" LLMC_LIST##n "}, " factors ", add; }"                                              \
               : LLMC_SUMS##n                                                                         \
               : "l"(a.bits()), "l"(b.bits()), "r"(int(accumulate)))

// c[64, N] = a[64, 32] * b[N, 32]^T, plus c if `accumulate`. N is a multiple of 32.
template <int N>
__device__ __forceinline__ void wgmma_int8(int (&c)[N / 8][4], Descriptor a, Descriptor b, bool accumulate) {
  if constexpr (N == 32) LLMC_WGMMA_INT8(32, "%16, %17", "%18");
  if constexpr (N == 64) LLMC_WGMMA_INT8(64, "%32, %33", "%34");
  if constexpr (N == 96) LLMC_WGMMA_INT8(96, "%48, %49", "%50");
  if constexpr (N == 128) LLMC_WGMMA_INT8(128, "%64, %65", "%66");
  if constexpr (N == 160) LLMC_WGMMA_INT8(160, "%80, %81", "%82");
  if constexpr (N == 192) LLMC_WGMMA_INT8(192, "%96, %97", "%98");
  if constexpr (N == 224) LLMC_WGMMA_INT8(224, "%112, %113", "%114");
  if constexpr (N == 256) LLMC_WGMMA_INT8(256, "%128, %129", "%130");
}

}  // namespace llmc
