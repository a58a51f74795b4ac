// Hopper's TMA, for contiguous ranges (cp.async.bulk), which need no tensor map. One thread issues a copy into shared
// memory, and an mbarrier there counts the bytes as they arrive.
#pragma once

#include "device.cuh"

namespace llmc {

// True in one lane of the warp. Unlike `lane == 0`, it lets the compiler issue that lane's TMA from uniform registers.
__device__ __forceinline__ bool elect_one() {
  int chosen;
  asm volatile("{ .reg .pred one; elect.sync _|one, 0xffffffff; selp.b32 %0, 1, 0, one; }" : "=r"(chosen));
  return chosen;
}

// A phase completes with so many arrivals. Other threads may use the barrier after a __syncwarp() or __syncthreads().
__device__ __forceinline__ void mbarrier_init(unsigned barrier, int arrivals = 1) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

__device__ __forceinline__ void mbarrier_arrive(unsigned barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

// At the same mbarrier of the cluster's block with this rank.
__device__ __forceinline__ void mbarrier_arrive(unsigned barrier, int rank) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(barrier) : "r"(rank));
  asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(barrier) : "memory");
}

// A barrier for all threads of a cluster. It orders nothing but mbarrier_init().
__device__ __forceinline__ void cluster_sync() {
  asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
}

// Arrives, and makes the current phase also wait for `bytes` of TMA copies.
__device__ __forceinline__ void mbarrier_expect_tx(unsigned barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}

// The L2 cache policy for data that is read once.
__device__ __forceinline__ uint64_t l2_evict_first() {
  uint64_t policy;
  asm volatile("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  return policy;
}

// The range starts and ends on 16 bytes.
__device__ __forceinline__ void tma_load(unsigned to, const void* from, int bytes, unsigned barrier) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
               :
               : "r"(to), "l"(from), "r"(bytes), "r"(barrier)
               : "memory");
}

__device__ __forceinline__ void tma_load(unsigned to, const void* from, int bytes, unsigned barrier, uint64_t policy) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;"
      :
      : "r"(to), "l"(from), "r"(bytes), "r"(barrier), "l"(policy)
      : "memory");
}

// To the same place, and counted by the same mbarrier, in each of a cluster's blocks.
template <int Blocks>
__device__ __forceinline__ void tma_multicast(unsigned to, const void* from, int bytes, unsigned barrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster [%0], [%1], %2, [%3], %4;"
      :
      : "r"(to), "l"(from), "r"(bytes), "r"(barrier), "h"(uint16_t((1 << Blocks) - 1))
      : "memory");
}

// Waits until the phase with this parity has completed. The first phase has parity 0.
__device__ __forceinline__ void mbarrier_wait(unsigned barrier, int parity) {
  asm volatile("{ .reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; @!done bra again; }"
               :
               : "r"(barrier), "r"(parity)
               : "memory");
}

}  // namespace llmc
