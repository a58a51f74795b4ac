// The small operations of speculation. A thread takes one element through a whole list, so entries may overlap.
#include <algorithm>

#include "kv_page.cuh"
#include "numbers.cuh"

namespace llmc {
namespace {

constexpr int kThreads = 256;

// Travels as a kernel's argument, which spares a copy.
template <class Entry>
struct List {
  static constexpr int kMost = 128;
  int count;
  Entry entries[kMost];
};

template <class Entry, class Launch>
void in_lists(const Entry* entries, int count, Launch launch_one) {
  for (int first = 0; first < count; first += List<Entry>::kMost) {
    List<Entry> list{};
    list.count = std::min(count - first, int(List<Entry>::kMost));
    std::copy_n(entries + first, list.count, list.entries);
    launch_one(list);
  }
}

// blockIdx is (layer, KV head), and a thread has one dim of the key or of the value.
template <class Element>
__global__ void move_elements(Cache cache, const __grid_constant__ List<Move> list) {
  pdl_launch_dependents();
  pdl_wait();
  const auto element = [&](int slot) {
    const int64_t page = (int64_t(blockIdx.x) * cache.pages + slot / kPageTokens) * cache.kv_heads + blockIdx.y;
    const int token = slot % kPageTokens, dim = threadIdx.x % cache.cached_dim;
    const int place = threadIdx.x < cache.cached_dim ? key_offset(cache.cached_dim, token, dim)
                                                     : value_offset(cache.cached_dim, token, dim);
    return static_cast<Element*>(cache.data) + page * cache.halves * kPageTokens * cache.cached_dim + place;
  };
  for (int i = 0; i < list.count; ++i) *element(list.entries[i].target) = *element(list.entries[i].source);
}

__global__ void recount_tokens(uint32_t* counts, int stride, const __grid_constant__ List<Recount> list) {
  pdl_launch_dependents();
  pdl_wait();
  const int token = blockIdx.x * kThreads + threadIdx.x;
  for (int i = 0; token < stride && i < list.count; ++i) {
    const Recount entry = list.entries[i];
    const uint32_t count = counts[int64_t(entry.source) * stride + token];
    counts[int64_t(entry.target) * stride + token] = count + (token == entry.token);
  }
}

}  // namespace

void move_tokens(const Cache& cache, const Move* moves, int count) {
  in_lists(moves, count, [&](const List<Move>& list) {
    const dim3 grid(cache.layers, cache.kv_heads);
    const int threads = cache.halves * cache.cached_dim;
    cache.element_bytes == 1 ? launch<move_elements<uint8_t>>(grid, threads, 0, cache, list)
                             : launch<move_elements<Real>>(grid, threads, 0, cache, list);
  });
}

void recount(uint32_t* counts, int stride, const Recount* recounts, int count) {
  in_lists(recounts, count, [&](const List<Recount>& list) {
    launch<recount_tokens>(ceil_div(stride, kThreads), kThreads, 0, counts, stride, list);
  });
}

}  // namespace llmc
