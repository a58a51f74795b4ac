// Hopper's copies of whole ranges into shared memory. One thread starts them, and a barrier there counts their bytes.
#pragma once

#include "device.cuh"

namespace llmc {

// True in one lane of the warp, in a way that lets the compiler treat that lane's copies as the warp's.
__device__ __forceinline__ bool elected() {
  int chosen;
  asm volatile("{ .reg .pred one; elect.sync _|one, 0xffffffff; selp.b32 %0, 1, 0, one; }" : "=r"(chosen));
  return chosen;
}

// The warp may use the barrier after a __syncwarp().
__device__ __forceinline__ void open_barrier(unsigned barrier) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" ::"r"(barrier) : "memory");
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

// The barrier's phase ends when so many bytes have arrived.
__device__ __forceinline__ void expect_bytes(unsigned barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}

// The policy for data that is read once: it is the first to leave L2.
__device__ __forceinline__ uint64_t read_once() {
  uint64_t policy;
  asm volatile("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  return policy;
}

// The range starts and ends on 16 bytes.
__device__ __forceinline__ void copy_range(unsigned to, const void* from, int bytes, unsigned barrier) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
               :
               : "r"(to), "l"(from), "r"(bytes), "r"(barrier)
               : "memory");
}

__device__ __forceinline__ void copy_range(unsigned to, const void* from, int bytes, unsigned barrier,
                                           uint64_t policy) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;"
      :
      : "r"(to), "l"(from), "r"(bytes), "r"(barrier), "l"(policy)
      : "memory");
}

// Phases are told apart by whether their number is odd.
__device__ __forceinline__ void await_phase(unsigned barrier, int odd) {
  asm volatile("{ .reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; @!done bra again; }"
               :
               : "r"(barrier), "r"(odd)
               : "memory");
}

}  // namespace llmc
