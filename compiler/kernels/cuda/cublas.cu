#include <library_types.h>

#include <cstdio>

#include "cublas.cuh"
#include "device.cuh"
#include "symbols.cuh"

namespace llmc {
namespace {

constexpr int64_t kWorkspaceBytes = 32 << 20;  // what NVIDIA advises for Hopper; given, so that cuBLAS takes none
// From cublas_api.h.
constexpr int kPlain = 0, kTransposed = 1, kCompute32F = 68, kDefaultAlgorithm = -1, kNoReducedPrecisionSums = 16;

void* library;
void* handle;

template <class... Arguments>
void cublas(const char* name, Arguments... arguments) {
  if (const int status = call(library, name, arguments...)) {
    throw std::runtime_error(std::string(name) + ": " + call<const char*>(library, "cublasGetStatusString", status));
  }
}

}  // namespace

void open_cublas() {
  library = CUDART_VERSION >= 13000 ? open_library({"libcublas.so.13", "libcublas.so.12"})
                                    : open_library({"libcublas.so.12"});
  if (!library) {
    const std::string why = why_not_opened(CUDART_VERSION >= 13000 ? "nvidia-cublas" : "nvidia-cublas-cu12");
    fprintf(stderr, "Without cuBLAS, long prompts will be slower: %s\n", why.c_str());
    return;
  }
  cublas("cublasCreate_v2", &handle);
  cublas("cublasSetStream_v2", handle, stream);
  cublas("cublasSetMathMode", handle, kNoReducedPrecisionSums);
}

bool has_cublas() { return handle; }

void cublas_gemm(const void* x, const void* weights, int tokens, int rows, int columns, void* out, bool float_out,
                 Scratch scratch) {
  constexpr int kStored = LLMC_DTYPE == 0 ? CUDA_R_32F : LLMC_DTYPE == 1 ? CUDA_R_16F : CUDA_R_16BF;
  const float one = 1, zero = 0;
  cublas("cublasSetWorkspace_v2", handle, scratch.take<char>(kWorkspaceBytes), size_t(kWorkspaceBytes));
  // cuBLAS is column-major, so it is asked for the transpose.
  cublas("cublasGemmEx", handle, kTransposed, kPlain, rows, tokens, columns, &one, weights, kStored, columns, x,
         kStored, columns, &zero, out, float_out ? int(CUDA_R_32F) : kStored, rows, kCompute32F, kDefaultAlgorithm);
}

}  // namespace llmc
