// The library's entry points: tensors in, backend.h's plain arguments out. The VM finds them by name.
// compiler/nn/ops.py emits the calls to the operations; runtime/worker/worker.py calls the rest.
#include <tvm/ffi/container/shape.h>
#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/function.h>
#include <tvm/ffi/optional.h>

#include <algorithm>

#include "backend.h"

namespace llmc {
namespace {
namespace ffi = tvm::ffi;
using Tensor = ffi::TensorView;
using Maybe = ffi::Optional<Tensor>;

int this_rank = 0;

template <class T = char>
T* data(const Tensor& tensor) {
  return reinterpret_cast<T*>(static_cast<char*>(tensor.data_ptr()) + tensor.byte_offset());
}
template <class T = char>
T* data(const Maybe& tensor) {
  return tensor.has_value() ? data<T>(tensor.value()) : nullptr;
}
int size(const Tensor& tensor, int axis) { return int(tensor.size(axis)); }
int64_t bytes(const Tensor& tensor) { return int64_t(ffi::GetDataSize(tensor)); }
Scratch scratch_of(const Tensor& tensor) { return {data(tensor), bytes(tensor)}; }

// A packed matrix is uint8 [strips, strip bytes].
Matrix matrix_of(const Tensor& packed, int columns, int bits, bool zeros) {
  const Matrix matrix{data(packed), size(packed, 0) * kStripRows, columns, bits, zeros};
  if (matrix.strip_bytes() != packed.size(1)) throw std::runtime_error("a packed matrix has the wrong size");
  return matrix;
}

// A term that every rank holds enters a sum over ranks once.
template <class T>
const T* once(const Maybe& tensor, bool summed) {
  return summed && this_rank != 0 ? nullptr : data<T>(tensor);
}

// ---- Operations

void Pack(Tensor values, Maybe scales, Maybe zeros, int columns, int bits, Tensor packed) {
  pack(matrix_of(packed, columns, bits, zeros.has_value()), data(values), data(scales), data(zeros));
}

void LinearOp(Tensor x, Maybe norm_weight, Maybe norm_bias, double eps, Maybe permutation, Tensor packed, int columns,
              int bits, bool zeros, Maybe bias, int activation, bool gated, Maybe residual, bool summed,
              Tensor scratch, Tensor out) {
  if (!size(x, 0)) return;  // the last layer of a step that wants no rows; likewise below
  linear({data(x), size(x, 0), size(x, 1), {data<float>(norm_weight), data<float>(norm_bias), float(eps)},
          data<int32_t>(permutation), matrix_of(packed, columns, bits, zeros), once<float>(bias, summed),
          Activation(activation), gated, once<float>(residual, summed), data(out), size(out, 1),
          out.dtype().bits == 32 && activation == kIdentity},
         scratch_of(scratch));
}

void EmbedOp(Tensor ids, Tensor last_tokens, Tensor packed, int columns, int bits, int vocab, double scale,
             Maybe replacements, Maybe residual, bool summed, Tensor out) {
  const Matrix table = matrix_of(packed, columns, bits, false);
  const int first = summed ? this_rank * table.rows : 0;
  embed({data<int32_t>(ids), size(ids, 0), data<int32_t>(last_tokens), table, first,
         std::max(0, std::min(table.rows, vocab - first)), float(scale), once<float>(replacements, summed), vocab,
         once<float>(residual, summed), data<float>(out), size(out, 1)});
}

void NormalizeOp(Tensor x, Tensor weight, Maybe bias, double eps, Maybe residual, Tensor out) {
  if (!size(x, 0)) return;
  normalize(data<float>(x), size(x, 0), size(x, 1), {data<float>(weight), data<float>(bias), float(eps)},
            data<float>(residual), data<float>(out));
}

void GatherRowsOp(Tensor x, Tensor rows, Tensor out) {
  if (!size(rows, 0)) return;
  const int words = size(x, 1) * x.dtype().bits / 32;  // it only moves them, so the type does not matter
  gather_rows(data<float>(x), words, data<int32_t>(rows), size(rows, 0), data<float>(out));
}

void RopeTableOp(Tensor positions, Tensor frequencies, double magnitude, Tensor out) {
  rope_table(data<int32_t>(positions), size(positions, 0), data<float>(frequencies), size(frequencies, 0),
             float(magnitude), data<float>(out));
}

// `cache` is [layers, pages, kv_heads, 2, 16 * kCachedDim].
template <auto attention>
void AttentionOp(Tensor qkv, Maybe query_norm, Maybe key_norm, double eps, Maybe rope, Tensor positions, Tensor slots,
                 Tensor hidden, Tensor sequences, Tensor pages, Tensor cache, int layer, int heads, double scale,
                 double softcap, int window, Tensor scratch, Tensor out) {
  const Batch batch{size(qkv, 0), size(sequences, 0), data<int32_t>(positions), data<int32_t>(slots),
                    data<uint64_t>(hidden), data<Sequence>(sequences), data<int32_t>(pages)};
  const int pairs = rope.has_value() ? size(rope.value(), 2) : 0;
  attention({data(qkv), heads, size(cache, 2), {data<float>(query_norm), nullptr, float(eps)},
             {data<float>(key_norm), nullptr, float(eps)}, data<float>(rope), pairs, batch,
             data(cache) + bytes(cache) / size(cache, 0) * layer, float(scale), float(softcap), window, data(out)},
            scratch_of(scratch));
}

void CutPatchesOp(Tensor pixels, int patch, double red_mean, double green_mean, double blue_mean, double red_deviation,
                  double green_deviation, double blue_deviation, int blank_rows, Tensor out) {
  cut_patches({data<uint8_t>(pixels), size(pixels, 0), patch, {float(red_mean), float(green_mean), float(blue_mean)},
               {float(red_deviation), float(green_deviation), float(blue_deviation)}, blank_rows, data(out),
               size(out, 0), size(out, 1)});
}

void SumSquaresOp(Tensor qkv, Tensor out) { sum_squares(data(qkv), size(qkv, 0), size(qkv, 1) / 3, data<float>(out)); }

void WideNormOp(Tensor qkv, Tensor squares, int whole_width, Tensor query_weight, Tensor key_weight, double eps,
                Tensor out) {
  wide_norm({data(qkv), size(qkv, 0), size(qkv, 1) / 3, data<float>(squares), whole_width, data<float>(query_weight),
             data<float>(key_weight), float(eps), data(out)});
}

// `rows` is int32 [rows, 16] and `out` int32 [rows, 42].
void SampleOp(Tensor logits, int vocab, int usable, double softcap, Tensor rows, Tensor extras, Tensor counts,
              Tensor last_tokens, Tensor scratch, Tensor out) {
  static_assert(sizeof(SampleRow) == 16 * 4 && sizeof(SampledToken) == 42 * 4);
  sample({data<float>(logits), size(logits, 0), size(logits, 1), vocab, usable, float(softcap), data<SampleRow>(rows),
          data<int32_t>(extras), data<uint32_t>(counts), data<int32_t>(last_tokens), data<SampledToken>(out)},
         scratch_of(scratch));
}

// The lists are int32 arrays on the host.
void MoveTokens(Tensor cache, Tensor moves) {
  const Cache whole{data(cache), size(cache, 0), size(cache, 1), size(cache, 2), size(cache, 4) / kPageTokens};
  move_tokens(whole, data<Move>(moves), int(bytes(moves) / sizeof(Move)));
}

void RecountOp(Tensor counts, Tensor recounts) {
  recount(data<uint32_t>(counts), size(counts, 1), data<Recount>(recounts), int(bytes(recounts) / sizeof(Recount)));
}

void AddOp(Tensor x, Maybe y, Tensor out) { add(data(x), x.dtype().bits == 32, data(y), x.numel(), data(out)); }

void AllReduceOp(Tensor x, Tensor out) {
  if (size(x, 0)) all_reduce(data<float>(x), x.numel(), data<float>(out));
}

void AllGatherOp(Tensor x, Tensor scratch, Tensor out) {
  if (size(x, 0)) all_gather(data(x), size(x, 0), bytes(x) / size(x, 0), data(out), scratch_of(scratch));
}

// ---- Memory and the device

struct Borrowed {
  void* address;
  void AllocData(DLTensor* tensor) { tensor->data = address; }
  void FreeData(DLTensor*) {}
};

DLDevice this_device{kDLCPU, 0};

void Open(int index, int threads) {
  open_device(index, threads);
  this_device = {DLDeviceType(kDeviceType), index};
}

ffi::Tensor Allocate(int64_t count, bool host) {
  return ffi::Tensor::FromNDAlloc(Borrowed{allocate(count, host)}, ffi::Shape({count}), {kDLUInt, 8, 1},
                                  host ? DLDevice{kDLCPU, 0} : this_device);
}

// Part of `base`, which must outlive the view.
ffi::Tensor View(Tensor base, int64_t offset, ffi::Shape shape, DLDataType dtype) {
  if (offset < 0 || offset + int64_t(ffi::GetDataSize(shape.Product(), dtype)) > bytes(base)) {
    throw std::runtime_error("a view reaches beyond its buffer");
  }
  return ffi::Tensor::FromNDAlloc(Borrowed{data(base) + offset}, shape, dtype, base.device());
}

// Copies the first `count` bytes.
void Copy(Tensor from, Tensor to, int64_t count) {
  if (count > bytes(from) || count > bytes(to)) throw std::runtime_error("a copy reaches beyond its buffer");
  copy(data(to), data(from), count);
}

ffi::Shape Memory() {
  int64_t free = 0, total = 0;
  device_memory(&free, &total);
  return ffi::Shape({free, total});
}

ffi::String NewAddress() {
  char text[512] = {};
  new_address(text);
  return ffi::String(static_cast<const char*>(text));
}

void Connect(ffi::String address, int rank, int ranks) {
  connect(address.c_str(), rank, ranks);
  this_rank = rank;
}

}  // namespace
}  // namespace llmc

TVM_FFI_DLL_EXPORT_TYPED_FUNC(llmc_pack, llmc::Pack);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(llmc_linear, llmc::LinearOp);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(llmc_embed, llmc::EmbedOp);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(llmc_normalize, llmc::NormalizeOp);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(llmc_gather_rows, llmc::GatherRowsOp);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(llmc_rope_table, llmc::RopeTableOp);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(llmc_attention, llmc::AttentionOp<llmc::decoder::attention>);
#ifdef LLMC_ENCODER
TVM_FFI_DLL_EXPORT_TYPED_FUNC(llmc_encoder_attention, llmc::AttentionOp<llmc::encoder::attention>);
#endif
TVM_FFI_DLL_EXPORT_TYPED_FUNC(llmc_cut_patches, llmc::CutPatchesOp);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(llmc_sum_squares, llmc::SumSquaresOp);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(llmc_wide_norm, llmc::WideNormOp);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(llmc_sample, llmc::SampleOp);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(llmc_move_tokens, llmc::MoveTokens);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(llmc_recount, llmc::RecountOp);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(llmc_add, llmc::AddOp);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(llmc_all_reduce, llmc::AllReduceOp);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(llmc_all_gather, llmc::AllGatherOp);

TVM_FFI_DLL_EXPORT_TYPED_FUNC(llmc_open, llmc::Open);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(llmc_memory, llmc::Memory);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(llmc_allocate, llmc::Allocate);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(llmc_view, llmc::View);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(llmc_copy, llmc::Copy);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(llmc_record, llmc::record);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(llmc_wait, llmc::wait);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(llmc_begin_graph, llmc::begin_graph);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(llmc_end_graph, llmc::end_graph);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(llmc_run_graph, llmc::run_graph);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(llmc_new_address, llmc::NewAddress);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(llmc_connect, llmc::Connect);
