// Warp specialization on Hopper: a block has a producer, which issues TMA, and two consumer warpgroups, which issue
// WGMMA.
#pragma once

#include "tma.cuh"

namespace llmc {

constexpr int kWarpgroupThreads = 128, kConsumers = 2, kConsumerWarps = 4 * kConsumers;
constexpr int kSpecializedThreads = (1 + kConsumers) * kWarpgroupThreads;

// Every thread starts with 168 registers. The producer gives most of its own to the consumers. Each is called by a
// whole warpgroup.
template <int Kept = 24>
__device__ __forceinline__ void become_producer() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Kept));
}
template <int Kept = 24>
__device__ __forceinline__ void become_consumer() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(168 + (168 - Kept) / kConsumers));
}

// `threads` counts those that sync and those that only arrive.
__device__ __forceinline__ void named_barrier_sync(int id, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}
__device__ __forceinline__ void named_barrier_arrive(int id, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

// A thread's position in a circular buffer of stages, like CUTLASS's PipelineTmaAsync with its PipelineState. Each
// stage has a `full` mbarrier, which its copies complete, and an `empty` one, at which every consumer warp arrives.
// If a cluster's Blocks fill each other's stages, those are the warps of them all.
template <int Stages, int Blocks = 1>
struct Pipeline {
  static constexpr int kBytes = 2 * Stages * sizeof(uint64_t);

  unsigned barriers;  // the address of kBytes of shared memory
  int stage = 0, parity = 0;

  // By one thread, before a __syncthreads(). A stage is full after so many arrivals.
  __device__ __forceinline__ void init(int producers = 1) const {
#pragma unroll
    for (int i = 0; i < Stages; ++i)
      mbarrier_init(barriers + 16 * i, producers), mbarrier_init(barriers + 16 * i + 8, Blocks * kConsumerWarps);
  }
  __device__ __forceinline__ unsigned full() const { return barriers + 16 * stage; }
  __device__ __forceinline__ unsigned empty() const { return full() + 8; }
  __device__ __forceinline__ void advance() {
    if (++stage == Stages) stage = 0, parity ^= 1;
  }

  // Waits until the stage may be overwritten. In the first lap it returns at once.
  __device__ __forceinline__ void producer_acquire() const { mbarrier_wait(empty(), parity ^ 1); }
  __device__ __forceinline__ void consumer_wait() const { mbarrier_wait(full(), parity); }
  // By a whole warp, once its WGMMAs on the stage have completed.
  __device__ __forceinline__ void consumer_release() const {
    const int lane = threadIdx.x % 32;
    if (lane < Blocks) Blocks > 1 ? mbarrier_arrive(empty(), lane) : mbarrier_arrive(empty());
  }
};

}  // namespace llmc
