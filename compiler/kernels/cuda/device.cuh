// The CUDA stream, kernel launches, and small device-side building blocks: PDL, cp.async and reductions.
#pragma once

#include <cuda_runtime.h>

#include <algorithm>

#include "backend.h"

// The architecture whose instructions the kernels may use. Setting it below the GPU's own runs an older code path.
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

// Programmatic dependent launch (PDL). From sm_90 on, a kernel starts while the ones before it still run, and spends
// that time fetching weights. It calls pdl_wait() before it reads what they wrote or writes anything; weights and the
// step's integer inputs may be read earlier. At least one block of every kernel must wait, or the next kernel could
// overtake the previous one.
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

// In this order, the next kernel may also read what the earlier ones wrote before it waits itself. It must do so with
// __ldcg(), since L1 may still hold older values.
__device__ __forceinline__ void pdl_wait_then_launch() {
  pdl_wait();
  pdl_launch_dependents();
}

// A kernel with dynamic shared memory states MaxSharedBytes: the most that a block can need, its static arrays
// included. So one that does not fit an architecture fails to compile for it. ptxas checks those that have only static
// arrays.
template <auto Kernel, int MaxSharedBytes = 0, int ClusterBlocks = 1, class... Arguments>
void launch(dim3 grid, int threads, int shared_bytes, Arguments... arguments) {
  static_assert(MaxSharedBytes <= kMaxSharedPerBlock, "a kernel needs more shared memory than this architecture has");
  if (shared_bytes > MaxSharedBytes) throw std::runtime_error("a kernel needs more shared memory than it declared");
  static int allowed = 24 << 10;  // static and dynamic together may reach 48 KiB without opting in
  if (shared_bytes > allowed) {
    check(cudaFuncSetAttribute(Kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes), "sizing a kernel");
    allowed = shared_bytes;
  }
  cudaLaunchAttribute attributes[2] = {{cudaLaunchAttributeProgrammaticStreamSerialization},
                                       {cudaLaunchAttributeClusterDimension}};
  attributes[0].val.programmaticStreamSerializationAllowed = 1;
  attributes[1].val.clusterDim = {ClusterBlocks, 1, 1};
  constexpr unsigned kUsed = LLMC_SM < 90 ? 0 : ClusterBlocks == 1 ? 1 : 2;
  const cudaLaunchConfig_t config{grid, dim3(threads), size_t(shared_bytes), stream, attributes, kUsed};
  check(cudaLaunchKernelEx(&config, Kernel, arguments...), "launching a kernel");
}

__device__ __forceinline__ void prefetch(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

__device__ __forceinline__ void prefetch_l1(const void* address) {
  asm volatile("prefetch.global.L1 [%0];" ::"l"(address));
}

// Prefetches a range into L2. It starts and ends on 16 bytes.
__device__ __forceinline__ void tma_prefetch(const void* first, int bytes) {
#if LLMC_SM >= 90
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(first), "r"(bytes));
#endif
}

// Stops the compiler from recomputing a value at each use.
__device__ __forceinline__ unsigned keep_in_register(unsigned number) {
  asm("" : "+r"(number));
  return number;
}

__device__ __forceinline__ unsigned shared_address(const void* pointer) {
  return keep_in_register(unsigned(__cvta_generic_to_shared(pointer)));
}

template <class Value>
__device__ __forceinline__ Value& in_shared(unsigned address) {
  return *static_cast<Value*>(__cvta_shared_to_generic(address));
}

// Copies 16 bytes from global to shared memory. cp_async_commit() closes a group of copies, and cp_async_wait<N>()
// returns when at most the last N groups are pending. Before sm_80 the copy is synchronous.
__device__ __forceinline__ void cp_async(unsigned to, const void* global) {
#if LLMC_SM >= 80
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(to), "l"(global) : "memory");
#else
  *static_cast<uint4*>(__cvta_shared_to_generic(to)) = *static_cast<const uint4*>(global);
#endif
}

__device__ __forceinline__ void cp_async_commit() {
#if LLMC_SM >= 80
  asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

template <int Pending>
__device__ __forceinline__ void cp_async_wait() {
#if LLMC_SM >= 80
  asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
#endif
}

// Hopper only. Followed by a barrier, it orders this thread's shared memory accesses before later TMA and WGMMA ones.
__device__ __forceinline__ void fence_proxy_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Sums over each aligned group of `Lanes` lanes. Every lane gets its group's sum.
template <int Lanes>
__device__ __forceinline__ float warp_sum(float value) {
#pragma unroll
  for (int distance = Lanes / 2; distance; distance /= 2) value += __shfl_xor_sync(~0u, value, distance);
  return value;
}

// The sum of this lane's value and all lower lanes'.
__device__ __forceinline__ int warp_prefix_sum(int value) {
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const int before = __shfl_up_sync(~0u, value, distance);
    if (threadIdx.x % 32 >= distance) value += before;
  }
  return value;
}

constexpr int kBlockSumBytes = 32 * sizeof(float);  // of static shared memory, in a kernel that calls block_sum()

// A block-wide reduction in a fixed order. Every thread gets the result.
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
