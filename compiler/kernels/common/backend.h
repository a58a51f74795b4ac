// What a back end (cpu/, cuda/) implements.
//
// The operations that a model calls are in abi.h, which is generated from ../signatures.py: read that file for their
// arguments and contracts. Here is what the worker calls directly. Faults are thrown as std::runtime_error.
//
// A build fixes LLMC_DTYPE (0 float32, 1 float16, 2 bfloat16), which C++ calls Stored. The files named attention* are
// compiled for each HeadShape (../sizes.py), whose fields are macros, into the namespace LLMC_STACK. Every other size
// is an argument.
#pragma once

#include <cstddef>
#include <cstdint>
#include <stdexcept>

#include "abi.h"

#ifdef __CUDACC__
#define LLMC_INLINE __host__ __device__ __forceinline__
#else
#define LLMC_INLINE static inline
#endif

namespace llmc {

LLMC_INLINE constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
LLMC_INLINE constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

// Memory that a kernel may use until it returns. The back end's __init__.py says how much each kernel needs.
struct Scratch {
  char* next;
  int64_t left;

  template <class T>
  T* take(int64_t count) {  // aligned to 256 bytes
    const int64_t bytes = round_up(count * int64_t(sizeof(T)), 256);
    if (bytes > left) throw std::runtime_error("a kernel needs more scratch memory than the compiler planned");
    next += bytes;
    left -= bytes;
    return reinterpret_cast<T*>(next - bytes);
  }
};

// Each operation's arguments pass through this on their way to the kernel. dispatch.cc has the cases that do anything.
template <class Op>
void complete(Op&) {}
void complete(Linear& op);
void complete(Experts& op);
void complete(Embed& op);
void complete(Attention& op);
void complete(GroupNorm& op);
extern int this_rank;

#ifdef LLMC_DTYPE
constexpr int kStoredBytes = LLMC_DTYPE == 0 ? 4 : 2;

constexpr int64_t Matrix::strip_bytes() const {
  const int64_t weights = int64_t(kStripRows) * columns;
  return bits ? weights * bits / 8 + weights / group * kStoredBytes * (zeros ? 2 : 1) : weights * kStoredBytes;
}
#endif

// A Matrix's format, as a type.
template <int Bits, bool Zeros, Coding Codes = kInteger, int Group = kGroup>
struct Format {
  static constexpr int kBits = Bits, kGroupSize = Group;
  static constexpr bool kZeros = Zeros;
  static constexpr Coding kCoding = Codes;
};

// Codes of 3, 5 and 6 bits are packed as two planes, so that no part of one lies across two bytes. This is the width of
// the low plane, and the high one has the rest.
LLMC_INLINE constexpr int low_plane_bits(int bits) { return bits == 8 ? 8 : bits >= 4 ? 4 : 2; }

// What the codes of kNl4 stand for.
#define LLMC_NL4_VALUES -127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113

// The build gives LLMC_FORMATS, a bit for each format that the model needs, to sources that call this or with_tile().
#ifdef LLMC_FORMATS
// Calls `use` with the matrix's Format.
template <class Use>
void with_format(const Matrix& matrix, Use use) {
#define LLMC_TRY_FORMAT(number, kBits, kZeros, kCoding, kSize)                                                 \
  if constexpr (LLMC_FORMATS >> number & 1) {                                                                  \
    if (matrix.bits == kBits && matrix.zeros == kZeros && matrix.coding == kCoding && matrix.group == kSize) { \
      return use(Format<kBits, kZeros, kCoding, kSize>{});                                                     \
    }                                                                                                          \
  }
  LLMC_EACH_FORMAT(LLMC_TRY_FORMAT)
  throw std::runtime_error("the library has no kernels for a matrix's format");
}
#endif

#ifdef LLMC_STACK
namespace LLMC_STACK {
constexpr int kHeadDim = LLMC_HEAD_DIM;
constexpr int kCachedDim = (kHeadDim + 31) / 32 * 32;  // a head's width in the cache
constexpr bool kCausal = LLMC_CAUSAL, kLatent = LLMC_LATENT_DIM > 0, kFp8Cache = LLMC_FP8;
constexpr int kValueDim = kLatent ? LLMC_LATENT_DIM : kHeadDim;  // also how many dims a norm covers
constexpr int kCachedValueDim = (kValueDim + 31) / 32 * 32;
constexpr int kFirstRotated = LLMC_LATENT_DIM;
constexpr int kPageHalves = kLatent ? 1 : 2;  // keys, and values

// Where a head starts in qkv. Heads are numbered as if it had all queries, keys and values, whatever its kv_source.
LLMC_INLINE int64_t head_start(const Attention& op, int token, int head) {
  const int present = op.heads + (kCached - op.kv_source) * op.kv_heads;
  return (int64_t(token) * present + (head < present ? head : head - op.kv_heads)) * kHeadDim;
}
static_assert(kCached - kProjected == 2 && kCached - kKeys == 1);

void attention(const Attention& op, Scratch scratch);
}  // namespace LLMC_STACK
#endif

// ---- Loading

// Lays out `into` from arrays in the stored format (llmc/weights.py), padded to its rows and columns. `values` are
// codes, or Stored weights if there are no `scales`.
void pack(const Matrix& into, const void* values, const void* scales, const void* zeros);
// Fills `copy` from a packed matrix. It is weak, since only a CUDA library with 8-bit activations has it.
__attribute__((weak)) void make_int8_copy(const Matrix& matrix, char* copy, Scratch scratch);
void check_strip_bytes(const Matrix& matrix, int64_t planned);  // in dispatch.cc

// ---- Speculation. The lists are on the host, and their entries take effect one after another.

// A whole cache group: [layers, pages, kv_heads, halves, 16 * cached_dim]. A latent cache has only the keys' half.
struct Cache {
  void* data;
  int layers, pages, kv_heads, halves, cached_dim, element_bytes;
};
void move_tokens(const Cache& cache, const Move* moves, int count);
void recount(uint32_t* counts, int stride, const Recount* recounts, int count);  // `counts` is as in Sample
// In every layer. It is weak, since a library has it only along with recurrence().
__attribute__((weak)) void replay_states(const States& states, int layers, const Replay* replays, int count);

// ---- Joining the ranks

// `address` is the same on all ranks. CPU: the path of an empty file to share. CUDA: what new_address() gave rank 0.
void connect(const char* address, int rank, int ranks);
void new_address(char (&text)[512]);

// ---- The device. One per process. Work is queued in order; the CPU does it before returning.

extern const int kDeviceType;  // DLPack's code

void open_device(int index, int threads);
void device_memory(int64_t* free, int64_t* total);  // CUDA only
// Zeroed, aligned to 256 bytes, never freed. `host` memory is for queued copies. The CPU touches none of it yet.
void* allocate(int64_t bytes, bool host);
void copy(void* to, const void* from, int64_t bytes);  // other host memory than allocate()'s is read before it returns
void record(int event);                                // marks this point in the queue; events are 0 to 3
void wait(int event);
// CUDA only: work queued between the two calls is not run, but becomes a graph.
void begin_graph();
int end_graph();
void run_graph(int graph);

}  // namespace llmc
