// The library's entry points: tensors in, backend.h's plain arguments out. The VM and the worker find them by name.
// Those of the model's operations are generated from ../signatures.py; runtime/worker/ calls the rest.
#include <tvm/ffi/container/shape.h>
#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/function.h>
#include <tvm/ffi/optional.h>

#include "backend.h"

namespace llmc {
namespace {
namespace ffi = tvm::ffi;
using Tensor = ffi::TensorView;
using Maybe = ffi::Optional<Tensor>;

template <class T = char>
T* data(const Tensor& tensor) {
  return reinterpret_cast<T*>(static_cast<char*>(tensor.data_ptr()) + tensor.byte_offset());
}
template <class T = char>
T* data(const Maybe& tensor) {
  return tensor.has_value() ? data<T>(tensor.value()) : nullptr;
}
int size(const Tensor& tensor, int axis) { return int(tensor.size(axis)); }
int size(const Maybe& tensor, int axis) { return tensor.has_value() ? size(tensor.value(), axis) : 0; }
int64_t bytes(const Tensor& tensor) { return int64_t(ffi::GetDataSize(tensor)); }

// `packed` is uint8 [strips, bytes of a strip].
void Pack(Tensor values, Maybe scales, Maybe zeros, int columns, int bits, int coding, int group, Tensor packed) {
  const int rows = size(packed, 0) * kStripRows;
  const Matrix matrix{data(packed), rows, columns, bits, zeros.has_value(), Coding(coding), group};
  check_strip_bytes(matrix, packed.size(1));
  pack(matrix, data(values), data(scales), data(zeros));
}

void MakeInt8Copy(Tensor packed, int columns, int bits, bool zeros, int coding, int group, Tensor scratch,
                  Tensor copy) {
  const Matrix matrix{data(packed), size(packed, 0) * kStripRows, columns, bits, zeros, Coding(coding), group};
  make_int8_copy(matrix, data(copy), Scratch{data(scratch), bytes(scratch)});
}

// The lists are int32 arrays on the host.
void MoveTokens(Tensor cache, Tensor moves) {
  Cache whole{data(cache), size(cache, 0), size(cache, 1), size(cache, 2), size(cache, 3)};
  whole.cached_dim = size(cache, 4) / kPageTokens, whole.element_bytes = cache.dtype().bits / 8;
  move_tokens(whole, data<Move>(moves), int(bytes(moves) / sizeof(Move)));
}

void RecountOp(Tensor counts, Tensor recounts) {
  recount(data<uint32_t>(counts), size(counts, 1), data<Recount>(recounts), int(bytes(recounts) / sizeof(Recount)));
}

void ReplayStates(Tensor slots, Tensor journal, int key_dim, int value_dim, Tensor replays) {
  States states{data<float>(slots), data<float>(journal), 0, key_dim, value_dim};
  states.slots = size(slots, 1), states.heads = size(slots, 2), states.state_floats = size(slots, 3);
  states.journal_rows = size(journal, 1), states.journal_floats = size(journal, 3);
  replay_states(states, size(slots, 0), data<Replay>(replays), int(bytes(replays) / sizeof(Replay)));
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

#include "exports.inc"

TVM_FFI_DLL_EXPORT_TYPED_FUNC(llmc_pack, llmc::Pack);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(llmc_make_int8_copy, llmc::MakeInt8Copy);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(llmc_move_tokens, llmc::MoveTokens);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(llmc_recount, llmc::RecountOp);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(llmc_replay_states, llmc::ReplayStates);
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
