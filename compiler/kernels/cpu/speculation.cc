// The small operations of speculation. They move a few kilobytes, which is less than waking the pool is worth.
#include <cstring>

#include "backend.h"

namespace llmc {

// attention_cache.h gives the order within a page.
void move_tokens(const Cache& cache, const Move* moves, int count) {
  struct Element {
    char bytes[kStoredBytes];
  };
  const int dim = cache.cached_dim, values = kPageTokens * dim;
  for (int64_t layer = 0; layer < cache.layers; ++layer) {
    for (int head = 0; head < cache.kv_heads; ++head) {
      const auto page = [&](int slot) {
        const int64_t index = (layer * cache.pages + slot / kPageTokens) * cache.kv_heads + head;
        return static_cast<Element*>(cache.data) + index * 2 * values;
      };
      for (const Move* move = moves; move < moves + count; ++move) {
        Element *from = page(move->source), *to = page(move->target);
        const int from_place = move->source % kPageTokens, to_place = move->target % kPageTokens;
        for (int i = 0; i < dim; ++i) to[i * kPageTokens + to_place] = from[i * kPageTokens + from_place];
        memmove(to + values + to_place * dim, from + values + from_place * dim, dim * sizeof(Element));
      }
    }
  }
}

void recount(uint32_t* counts, int stride, const Recount* recounts, int count) {
  for (const Recount* entry = recounts; entry < recounts + count; ++entry) {
    uint32_t* to = counts + int64_t(entry->target) * stride;
    memmove(to, counts + int64_t(entry->source) * stride, stride * sizeof(uint32_t));
    if (entry->token >= 0) ++to[entry->token];
  }
}

}  // namespace llmc
