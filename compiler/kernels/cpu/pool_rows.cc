// The mean or the maximum of each sequence's rows.
#include "pool.h"
#include "simd.h"

namespace llmc {

void pool_rows(const PoolRows& op) {
  parallel_for(op.sequences, [&](int index) {
    const int first = op.first[index], end = op.sequence[index].first_token + op.sequence[index].count;
    for (int column = 0; column < op.width; column += kLanes) {
      const auto row = [&](int token) {
        return load_first(op.x + int64_t(token) * op.width + column, op.width - column);
      };
      Floats total = row(first);
      for (int token = first + 1; token < end; ++token)
        total = op.maximum ? larger(total, row(token)) : total + row(token);
      if (!op.maximum) total /= float(end - first);
      store_first(op.out + int64_t(index) * op.width + column, total, op.width - column);
    }
  });
}

}  // namespace llmc
