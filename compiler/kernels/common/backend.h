// What a back end (cpu/, cuda/) implements. exports.cc hands these to the Relax VM and to the workers.
//
// A build fixes LLMC_DTYPE (0 float32, 1 float16, 2 bfloat16) and, in the files named attention*, LLMC_HEAD_DIM;
// every other size is an argument. For a vision encoder those files are compiled once more, with LLMC_ENCODER.
// Three element types appear below:
//   Stored  LLMC_DTYPE: scales, zeros, unquantized matrices and the KV cache
//   Act     activations between two kernels: float on the CPU, Stored on CUDA
//   float   the residual stream, logits, norm weights and biases
// Arrays are dense, row-major and on the device; the ones a kernel writes start on 64 bytes and overlap no input.
// Faults are thrown as std::runtime_error.
#pragma once

#include <cstddef>
#include <cstdint>
#include <stdexcept>

#ifdef __CUDACC__
#define LLMC_INLINE __host__ __device__ __forceinline__
#else
#define LLMC_INLINE static inline
#endif

#ifdef LLMC_ENCODER
#define LLMC_STACK encoder
#else
#define LLMC_STACK decoder
#endif

namespace llmc {

constexpr int kStoredBytes = LLMC_DTYPE == 0 ? 4 : 2;
constexpr int kHeadDim = LLMC_HEAD_DIM;                // a multiple of 8, at most 256
constexpr int kCachedDim = (kHeadDim + 31) / 32 * 32;  // a head's width in the cache
constexpr int kGroup = 32;                             // weights to a scale
constexpr int kPageTokens = 16;
constexpr int kStripRows = 32;
constexpr int kColumnTile = 64;
constexpr int kMaxTopLogprobs = 20;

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

// ---- Matrices

// A matrix in the back end's own layout: strips of 32 rows, one after another, each of strip_bytes().
struct Matrix {
  char* data;
  int rows;     // a multiple of kStripRows
  int columns;  // a multiple of kColumnTile; those beyond the input's width hold the weight 0
  int bits;     // 4, 8, or 0 for Stored values
  bool zeros;   // only if quantized

  constexpr int64_t strip_bytes() const {
    const int64_t weights = int64_t(kStripRows) * columns;
    return bits ? weights * bits / 8 + weights / kGroup * kStoredBytes * (zeros ? 2 : 1) : weights * kStoredBytes;
  }
};

// Lays out `into` from arrays in the stored format (llmc/weights.py), padded to its rows and columns. `values` are
// codes, or Stored weights if there are no `scales`. A weight is (code - zero) * scale, zero being 2^(bits-1) if absent.
void pack(const Matrix& into, const void* values, const void* scales, const void* zeros);

// ---- The decoder's operations

struct Norm {
  const float* weight;  // null: no norm
  const float* bias;    // null: RMS norm; otherwise layer norm
  float eps;
};

enum Activation : int { kIdentity = 0, kSilu = 1, kGeluTanh = 2, kGelu = 3 };

// out = residual + activation(permute(norm(x)) * weight^T + bias)
struct Linear {
  const void* x;  // [tokens, width]; float if there is a norm, otherwise Act
  int tokens;
  int width;  // a multiple of 8
  Norm norm;
  // Null, and then width <= weight.columns < width + 64; or [weight.columns]: column j takes input permutation[j].
  const int32_t* permutation;
  Matrix weight;
  const float* bias;  // null, or [weight.rows]
  Activation activation;
  // Each strip is 16 gate rows and then their 16 up rows, and gives 16 outputs: activation(gate) * up.
  bool gated;
  const float* residual;  // null, or like `out`; never with an activation
  void* out;              // [tokens, outputs]
  int outputs;            // a multiple of 8; the matrix's further rows are padding
  bool float_out;         // otherwise Act; always true with a residual, never with an activation
};
void linear(const Linear& op, Scratch scratch);

// out[t] = residual[t] + scale * table[id - first_id], or without the last term if the id is not in the table.
struct Embed {
  const int32_t* ids;  // [tokens]; an id below 0 stands for last_tokens[-1 - id]
  int tokens;
  const int32_t* last_tokens;
  Matrix table;
  int first_id;
  int id_count;  // rows of the table that are not padding
  float scale;
  const float* replacements;  // null, or [..., width]: id >= vocab takes row id - vocab, not scaled
  int vocab;
  const float* residual;  // null, or like `out`
  float* out;             // [tokens, width]
  int width;
};
void embed(const Embed& op);

// out = residual + norm(x), each [tokens, width]. The residual may be null.
void normalize(const float* x, int tokens, int width, const Norm& norm, const float* residual, float* out);

// out[r] = x[rows[r]]
void gather_rows(const float* x, int width, const int32_t* rows, int count, float* out);

// out[t] = magnitude * (cos(a), sin(a)) as [tokens, 2, pairs], where a = float(positions[t]) * frequencies in float.
void rope_table(const int32_t* positions, int tokens, const float* frequencies, int pairs, float magnitude, float* out);

struct Sequence {
  int32_t first_token;  // where its new tokens start in the step
  int32_t count;        // how many there are; 0 marks padding
  int32_t length;       // cached and new tokens together
  int32_t first_page;   // where its page table starts in Batch::pages
};

struct Batch {
  int tokens;
  int sequences;
  const int32_t* positions;  // [tokens]
  const int32_t* slots;      // [tokens]: page * 16 + place in the page; -1 marks padding, which writes nothing
  const uint64_t* hidden;    // [tokens]: bit j hides new token j of the same sequence; 0 except in trees
  const Sequence* sequence;  // [sequences]
  const int32_t* pages;
};

// Norms and rotates queries and keys, writes keys and values to the cache, and attends. New token i of a sequence has
// index length - count + i. It sees the indices up to its own, except hidden ones and, if there is a window, those
// at or below its position - window.
struct Attention {
  const void* qkv;  // Act [tokens, heads + 2 * kv_heads, kHeadDim]
  int heads;        // a multiple of kv_heads; neighbours share a KV head
  int kv_heads;
  Norm query_norm, key_norm;  // RMS, over one head
  const float* rope;          // null, or from rope_table(); rotates (i, i + rope_pairs) for i < rope_pairs
  int rope_pairs;
  Batch batch;
  // This layer's Stored [pages, kv_heads, 2, 16 * kCachedDim]; the back end orders the last axis as it likes. It starts
  // as zeros, and pages are reused without clearing: what lies beyond a sequence's length must not reach its result.
  void* cache;
  float scale;
  float softcap;  // 0 is off
  int window;     // 0 is off
  void* out;      // Act [tokens, heads, kHeadDim]
};
namespace decoder {
constexpr bool kCausal = true;
void attention(const Attention& op, Scratch scratch);
}  // namespace decoder

// ---- The vision encoder's further operations

// Every token sees its whole sequence. There are neither trees nor windows.
namespace encoder {
constexpr bool kCausal = false;
void attention(const Attention& op, Scratch scratch);
}  // namespace encoder

// A row of `out` is one patch as [3, patch, patch], each value (pixel / 255 - mean) / deviation, and then zeros.
struct Patches {
  const uint8_t* pixels;  // [side, side, 3]; what is left beyond the last whole patch is unused
  int side, patch;
  float mean[3], deviation[3];
  int blank_rows;  // of zeros, before the first patch
  void* out;       // Act [rows, width]
  int rows, width;
};
void cut_patches(const Patches& op);

// An RMS norm of queries and of keys over all heads, in two parts, so that ranks can add their sums in between.
// `qkv` is Act [tokens, 3, width]. out[t] = the sums of squares of (queries, keys).
void sum_squares(const void* qkv, int tokens, int width, float* out);
struct WideNorm {
  const void* qkv;
  int tokens, width;
  const float* squares;  // [tokens, 2], over `whole_width` values
  int whole_width;
  const float *query_weight, *key_weight;  // [width]
  float eps;
  void* out;  // like `qkv`; the values are copied
};
void wide_norm(const WideNorm& op);

// ---- Sampling (runtime/messages/step.py gives the order of the filters)

struct SampleRow {
  int32_t seq_index;      // if not negative, draw a token for this seq_index
  int32_t target;    // else if not negative, score this token; else the row is padding
  uint32_t key[2];   // for noise.h: stands for (seed, choice)
  int32_t position;  // of the token to be drawn
  float temperature;  // 0 takes the first of the largest logits
  int32_t top_k;      // 0 is off; tokens that tie with the k-th are kept
  float top_p;        // keeps a token if the likelier ones hold less than this share; the likeliest always stays
  float min_p;
  float presence_penalty, frequency_penalty, repetition_penalty;
  int32_t bias_start;  // in Sample::extras: bias_count pairs of (token, bits of a float)
  int32_t bias_count;
  int32_t mask_start;    // in Sample::extras; -1 if there is no mask
  int32_t top_logprobs;  // -1: leave `logprob` and `top` unwritten
};

struct SampledToken {
  int32_t token;  // -1 if a logit is NaN or +inf, if no token is left, or if the target is not in the vocabulary
  float logprob;  // of the logits as they came (soft-capped), as are those in `top`
  struct {
    int32_t token;
    float logprob;
  } top[kMaxTopLogprobs];  // descending; ties go to the lower id
};

constexpr uint32_t kInPrompt = 1u << 31;

// A draw is the argmax of logit / temperature + gumbel() over the tokens that pass the filters. It is also written
// to last_tokens[seq_index] (0 in place of -1) and, if the row has a penalty, counted in counts[seq_index].
struct Sample {
  const float* logits;  // [rows, stride]
  int rows;
  int stride;  // a multiple of 32, at least `vocab`
  int vocab;   // logits from here on do not exist
  int usable;  // ids from here on count in logprobs, but are never drawn nor listed in `top`
  float softcap;
  const SampleRow* row;
  const int32_t* extras;
  uint32_t* counts;  // [seats, stride]: times in the output, plus kInPrompt
  int32_t* last_tokens;
  SampledToken* out;
};
void sample(const Sample& op, Scratch scratch);

// ---- Speculation. The lists are on the host, and their entries take effect one after another.

// The whole cache: Stored [layers, pages, kv_heads, 2, 16 * cached_dim].
struct Cache {
  void* data;
  int layers, pages, kv_heads, cached_dim;
};
struct Move {
  int32_t from, to;  // slots, as in Batch
};
// Copies tokens' keys and values in every layer.
void move_tokens(const Cache& cache, const Move* moves, int count);

struct Recount {
  int32_t from, to;  // seats
  int32_t token;     // counted once more; -1 for none
};
// counts[to] = counts[from], plus the token. `counts` is as in Sample.
void recount(uint32_t* counts, int stride, const Recount* recounts, int count);

// out = x + y, for Medusa's residual blocks. x is float or Act; y is Act or null; out is Act.
void add(const void* x, bool float_x, const void* y, int64_t count, void* out);

// ---- Collectives. Every rank gets the same bits.

// `address` is the same on all ranks. CPU: the path of an empty file to share. CUDA: what new_address() gave rank 0.
void connect(const char* address, int rank, int ranks);
void new_address(char (&text)[512]);
void all_reduce(const float* x, int64_t count, float* out);
// [rows, row_bytes] from each rank become [rows, ranks, row_bytes]; row_bytes is a multiple of 16.
void all_gather(const void* x, int rows, int64_t row_bytes, void* out, Scratch scratch);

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
