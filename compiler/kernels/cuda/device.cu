// The GPU: its memory, one stream, events and graphs.
#include <string>
#include <vector>

#include "cublas.cuh"
#include "device.cuh"

namespace llmc {
namespace {
cudaEvent_t events[4];
std::vector<cudaGraphExec_t> graphs;
}  // namespace

const int kDeviceType = 2;
cudaStream_t stream;
int sm_count;

void check(cudaError_t status, const char* doing) {
  if (status == cudaSuccess) return;
  std::string message = std::string("CUDA failed while ") + doing + ": " + cudaGetErrorString(status);
  if (status == cudaErrorInsufficientDriver) {
    message += ". The library was built with CUDA " + std::to_string(CUDART_VERSION / 1000) +
               "; update the driver, or compile with an older toolkit";
  }
  throw std::runtime_error(message);
}

void open_device(int index, int) {
  check(cudaSetDevice(index), "opening the GPU");
  if (stream) return;
  check(cudaDeviceGetAttribute(&sm_count, cudaDevAttrMultiProcessorCount, index), "opening the GPU");
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "opening the GPU");
  for (cudaEvent_t& event : events) check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "opening the GPU");
  open_cublas();
}

void device_memory(int64_t* free, int64_t* total) {
  size_t unused = 0, all = 0;
  check(cudaMemGetInfo(&unused, &all), "reading the free memory");
  *free = int64_t(unused);
  *total = int64_t(all);
}

void* allocate(int64_t bytes, bool host) {
  void* address = nullptr;
  const std::string doing = "allocating " + std::to_string(bytes >> 20) + (host ? " MiB on the host" : " MiB");
  bytes = round_up(bytes + !bytes, 256);
  check(host ? cudaMallocHost(&address, bytes) : cudaMalloc(&address, bytes), doing.c_str());
  check(cudaMemsetAsync(address, 0, bytes, stream), doing.c_str());
  check(cudaStreamSynchronize(stream), doing.c_str());
  return address;
}

void copy(void* to, const void* from, int64_t bytes) {
  if (bytes) check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream), "copying");
}

void record(int event) { check(cudaEventRecord(events[event], stream), "running a step"); }

void wait_for_event(cudaEvent_t event);  // in collectives.cu

void wait(int event) { wait_for_event(events[event]); }

void begin_graph() { check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeRelaxed), "capturing a graph"); }

int end_graph() {
  cudaGraph_t graph;
  cudaGraphExec_t runnable;
  check(cudaStreamEndCapture(stream, &graph), "capturing a graph");
  check(cudaGraphInstantiate(&runnable, graph, 0), "building a graph");
  check(cudaGraphDestroy(graph), "building a graph");
  check(cudaGraphUpload(runnable, stream), "building a graph");
  graphs.push_back(runnable);
  return int(graphs.size()) - 1;
}

void run_graph(int graph) { check(cudaGraphLaunch(graphs.at(graph), stream), "running a graph"); }

}  // namespace llmc
