// Collectives through NCCL, on the one stream, so that graphs capture them.
#include <cstdio>

#include "collectives.cuh"
#include "device.cuh"
#include "symbols.cuh"

namespace llmc {
namespace {

// From nccl.h.
constexpr int kSum = 0, kInProgress = 7;
struct UniqueId {
  unsigned char bytes[128];
};

void* communicator;
int rank_count;

void* nccl_library() {
  static void* library = open_library({"libnccl.so.2"});
  const char* package = CUDART_VERSION >= 13000 ? "nvidia-nccl-cu13" : "nvidia-nccl-cu12";
  if (!library) throw std::runtime_error("shards need NCCL: " + why_not_opened(package));
  return library;
}

void check_nccl(const char* name, int status) {
  if (!status) return;
  throw std::runtime_error(std::string(name) + ": " + call<const char*>(nccl_library(), "ncclGetErrorString", status) +
                           " " + call<const char*>(nccl_library(), "ncclGetLastError", communicator));
}

template <class... Arguments>
void nccl(const char* name, Arguments... arguments) {
  check_nccl(name, call(nccl_library(), name, arguments...));
}

// [ranks, rows, width] to [rows, ranks, width]
__global__ void interleave(const uint4* x, int width, uint4* out) {
  pdl_launch_dependents();
  pdl_wait();
  const uint4* from = x + (int64_t(blockIdx.y) * gridDim.x + blockIdx.x) * width;
  uint4* to = out + (int64_t(blockIdx.x) * gridDim.y + blockIdx.y) * width;
  for (int i = threadIdx.x; i < width; i += blockDim.x) to[i] = from[i];
}

}  // namespace

void new_address(char (&text)[512]) {
  UniqueId id;
  nccl("ncclGetUniqueId", &id);
  for (int i = 0; i < 128; ++i) snprintf(text + 2 * i, 3, "%02x", id.bytes[i]);
}

void connect(const char* address, int rank, int ranks) {
  UniqueId id;
  for (int i = 0; i < 128; ++i) {
    if (sscanf(address + 2 * i, "%2hhx", &id.bytes[i]) != 1) throw std::runtime_error("not an NCCL address");
  }
  nccl("ncclCommInitRank", &communicator, ranks, id, rank);
  rank_count = ranks;
  // NCCL makes its buffers for each algorithm at first use. Make it do so before the memory is measured.
  constexpr int64_t kLargest = 1 << 22;
  float* buffer;
  check(cudaMalloc(&buffer, (ranks + 1) * kLargest * sizeof(float)), "connecting the ranks");
  for (int64_t count = 256; count <= kLargest; count *= 4) {
    for (const NcclType type : {kNcclFloat32, kNcclFloat16, kNcclBfloat16}) {
      sum_over_ranks(buffer, buffer + kLargest, count, type);
    }
    nccl("ncclAllGather", buffer, buffer + kLargest, size_t(count), kNcclFloat32, communicator, stream);
  }
  check(cudaStreamSynchronize(stream), "connecting the ranks");
  check(cudaFree(buffer), "connecting the ranks");
}

// A collective whose peer or link is lost never ends, and NCCL says so only when it is asked.
void wait_for_event(cudaEvent_t event) {
  if (!communicator) return check(cudaEventSynchronize(event), "running a step");
  constexpr int kPollsPerCheck = 4096;  // a few milliseconds
  cudaError_t status;
  for (int64_t polls = 1; (status = cudaEventQuery(event)) == cudaErrorNotReady; ++polls) {
    if (polls % kPollsPerCheck) continue;
    int state = 0;
    nccl("ncclCommGetAsyncError", communicator, &state);
    if (state != kInProgress) check_nccl("ncclCommGetAsyncError", state);
  }
  check(status, "running a step");
}

void sum_over_ranks(const void* terms, void* out, int64_t count, NcclType type) {
  nccl("ncclAllReduce", terms, out, size_t(count), type, kSum, communicator, stream);
}

void all_gather(const AllGather& op, Scratch scratch) {
  const int64_t bytes = int64_t(op.rows) * op.row_bytes;
  void* gathered = op.rows == 1 ? op.out : scratch.take<char>(rank_count * bytes);
  nccl("ncclAllGather", op.x, gathered, size_t(bytes), kNcclBytes, communicator, stream);
  if (op.rows == 1) return;
  launch<interleave>(dim3(op.rows, rank_count), 1024, 0, static_cast<const uint4*>(gathered), op.row_bytes / 16,
                     static_cast<uint4*>(op.out));
}

}  // namespace llmc
