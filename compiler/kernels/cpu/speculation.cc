// The small operations of speculation. They move a few kilobytes, which is less than waking the pool is worth.
#include <cstring>

#include "backend.h"

namespace llmc {

// attention_cache.h gives the order within a page.
void move_tokens(const Cache& cache, const Move* moves, int count) {
  const int size = cache.element_bytes, row = cache.cached_dim * size, values = kPageTokens * row;
  for (int64_t layer = 0; layer < cache.layers; ++layer) {
    for (int head = 0; head < cache.kv_heads; ++head) {
      const auto page = [&](int slot) {
        const int64_t index = (layer * cache.pages + slot / kPageTokens) * cache.kv_heads + head;
        return static_cast<char*>(cache.data) + index * cache.halves * values;
      };
      for (const Move* move = moves; move < moves + count; ++move) {
        char *from = page(move->source), *to = page(move->target);
        const int from_place = move->source % kPageTokens, to_place = move->target % kPageTokens;
        for (int at = 0; at < values; at += kPageTokens * size) {
          char* const target = to + at + to_place * size;
          const char* const source = from + at + from_place * size;
          size == 1 ? memmove(target, source, 1) : memmove(target, source, kStoredBytes);
        }
        if (cache.halves == 2) memmove(to + values + to_place * row, from + values + from_place * row, row);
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
