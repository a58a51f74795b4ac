// The stream, and how kernels are launched on it.
#pragma once

#include <cuda_runtime.h>

#include <algorithm>

#include "backend.h"

// The instructions that the kernels may use. Setting it below the card's own runs an older card's code path.
#ifndef LLMC_SM
#define LLMC_SM LLMC_ARCH
#endif

namespace llmc {

extern cudaStream_t stream;
extern int sm_count;

void check(cudaError_t status, const char* doing);

// Bytes of shared memory in an SM, from the CUDA programming guide's table of compute capabilities. An architecture
// that is not named gets the least that any has had since Ampere, as sm_86, sm_89 and sm_120 do.
constexpr int shared_per_sm(int arch) {
  if (arch < 80) return 64 << 10;
  if (arch == 80 || arch == 87) return 164 << 10;
  return (arch == 90 || arch == 100 || arch == 103 ? 228 : 100) << 10;
}
constexpr int kSharedPerSm = std::min(shared_per_sm(LLMC_ARCH), shared_per_sm(LLMC_SM));
constexpr int kMaxSharedPerBlock = kSharedPerSm - (LLMC_SM >= 80 ? 1024 : 0);  // CUDA keeps 1 KiB for each block

// From sm_90 on, a kernel starts while the ones before it still run, and spends that time fetching weights. It calls
// pdl_wait() before it reads what they wrote or writes anything. Weights and the step's integers are safe earlier.
// At least one block of every kernel must await, or the next kernel could overtake the one before.
__device__ __forceinline__ void pdl_launch_dependents() {
#if LLMC_SM >= 90
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

__device__ __forceinline__ void pdl_wait() {
#if LLMC_SM >= 90
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// A kernel with dynamic shared memory states MaxSharedBytes: the most that a block can need, its static arrays
// included. So one that does not fit an architecture fails to compile for it. ptxas checks those that have only static
// arrays.
template <auto Kernel, int MaxSharedBytes = 0, class... Arguments>
void launch(dim3 grid, int threads, int shared_bytes, Arguments... arguments) {
  static_assert(MaxSharedBytes <= kMaxSharedPerBlock, "a kernel needs more shared memory than this architecture has");
  if (shared_bytes > MaxSharedBytes) throw std::runtime_error("a kernel needs more shared memory than it declared");
  static int allowed = 24 << 10;  // with its static arrays, a kernel has 48 KiB unless it asks
  if (shared_bytes > allowed) {
    check(cudaFuncSetAttribute(Kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes), "sizing a kernel");
    allowed = shared_bytes;
  }
  cudaLaunchAttribute early{};
  early.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  early.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config{grid, dim3(threads), size_t(shared_bytes), stream, &early, LLMC_SM >= 90};
  check(cudaLaunchKernelEx(&config, Kernel, arguments...), "launching a kernel");
}

__device__ __forceinline__ void prefetch(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// Asks L2 for a range that starts and ends on 16 bytes.
__device__ __forceinline__ void prefetch_range(const void* first, int bytes) {
#if LLMC_SM >= 90
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(first), "r"(bytes));
#endif
}

// Has the compiler keep a number in a register, instead of working it out again at each use.
__device__ __forceinline__ unsigned kept(unsigned number) {
  asm("" : "+r"(number));
  return number;
}

__device__ __forceinline__ unsigned shared_address(const void* pointer) {
  return kept(unsigned(__cvta_generic_to_shared(pointer)));
}

template <class Value>
__device__ __forceinline__ Value& in_shared(unsigned address) {
  return *static_cast<Value*>(__cvta_shared_to_generic(address));
}

// 16 bytes from global to shared memory. They have arrived once await_copies<N>() leaves only the last N batches open.
__device__ __forceinline__ void copy_async(unsigned to, const void* global) {
#if LLMC_SM >= 80
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(to), "l"(global) : "memory");
#else
  *static_cast<uint4*>(__cvta_shared_to_generic(to)) = *static_cast<const uint4*>(global);
#endif
}

__device__ __forceinline__ void close_copy_batch() {
#if LLMC_SM >= 80
  asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

template <int Open>
__device__ __forceinline__ void await_copies() {
#if LLMC_SM >= 80
  asm volatile("cp.async.wait_group %0;" ::"n"(Open) : "memory");
#endif
}

// Hopper only. Once a barrier has followed, this thread's uses of shared memory come before later bulk copies and
// warpgroup products.
__device__ __forceinline__ void fence_shared() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Over each run of `Lanes` lanes, and given to all of them.
template <int Lanes>
__device__ __forceinline__ float lanes_sum(float value) {
#pragma unroll
  for (int distance = Lanes / 2; distance; distance /= 2) value += __shfl_xor_sync(~0u, value, distance);
  return value;
}

constexpr int kBlockSumBytes = 32 * sizeof(float);  // of static shared memory, in a kernel that calls block_sum()

// Combines `value` over the block in a fixed order, and gives every thread the result.
template <class Value, class Combine>
__device__ __forceinline__ Value over_block(Value value, Combine combine) {
  __shared__ Value of_warp[32];
  for (int distance = 16; distance; distance /= 2) value = combine(value, __shfl_xor_sync(~0u, value, distance));
  __syncthreads();  // the previous call's readers are done
  if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = value;
  __syncthreads();
  const int warps = blockDim.x / 32;  // a power of two
  value = of_warp[threadIdx.x & (warps - 1)];
#pragma unroll 1
  for (int distance = warps / 2; distance; distance /= 2) value = combine(value, __shfl_xor_sync(~0u, value, distance));
  return value;
}

template <class Value>
__device__ __forceinline__ Value block_sum(Value value) {
  return over_block(value, [](Value a, Value b) { return a + b; });
}

}  // namespace llmc
