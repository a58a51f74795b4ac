// Attention over pages with mma(), by a team of warps that have the same 16 rows.
//
// A team is one warp, unless the head is large. Then each warp has a slice of the dims, of the keys and of the values
// alike, and the team adds up its scores through shared memory. So it reads each element of a page once.
#pragma once

#include "attention_merge.cuh"

namespace llmc::LLMC_STACK {

// A warp's share of a head, in chunks of 32 dims.
template <int Slices>
struct Slice {
  static constexpr int kValueChunks = kCachedValueDim / 32 / Slices, kValueParts = 4 * kValueChunks;
  static constexpr int kKeyChunks = (kChunks + Slices - 1) / Slices;  // a latent's rotated dims come on top

  static __device__ __forceinline__ unsigned index() { return threadIdx.x / 32 % Slices; }
  static __device__ __forceinline__ unsigned team() { return threadIdx.x / 32 / Slices; }
  // There are fewer rotated chunks than warps. One that gets none repeats the last, with queries of 0.
  static __device__ __forceinline__ bool has_chunk(int own) {
    return own < kChunks / Slices || own * Slices + index() < kChunks;
  }
  static __device__ __forceinline__ unsigned chunk(int own) {
    return own < kValueChunks ? index() * kValueChunks + own : min(own * Slices + index(), kChunks - 1u);
  }
};

// A lane's B fragments of pages that lie one after another. Lane t reads the values of tokens 4t to 4t + 3 in one load,
// so it must hold those tokens' scores: column c of a page's n-th MMA is token 4 * (c / 2) + 2n + c % 2.
template <int Slices>
struct PageFragments {
  using Own = Slice<Slices>;
  const Cached* first;

  __device__ __forceinline__ CachedEight keys(int page, int n, int chunk) const {
    const unsigned g = threadIdx.x % 32 / 4, own = key_offset(kCachedDim, g / 2 * 4 + g % 2, threadIdx.x % 4 * 8);
    // The swizzle is linear in XOR, so one register serves both n.
    return load_cached_eight(elements(page) + (own ^ key_offset(kCachedDim, 2 * n, 0)) +
                             Own::chunk(chunk) * key_offset(kCachedDim, 0, 32));
  }
  __device__ __forceinline__ CachedFour values(int page, int part) const {
    const unsigned own = value_offset(kCachedDim, threadIdx.x % 4 * 4, threadIdx.x % 32 / 4) +
                         Own::index() * (8 * Own::kValueParts * kPageTokens);
    return *reinterpret_cast<const CachedFour*>(elements(page) + own + 8 * part * kPageTokens);
  }

 private:
  __device__ __forceinline__ const Cached* elements(int page) const { return first + page * kPageHalves * kPageValues; }
};

// One page's fragments in registers, so that all their loads are issued at once.
template <int Slices>
struct LoadedFragments {
  using Own = Slice<Slices>;
  CachedEight all_keys[2][Own::kKeyChunks];
  CachedFour all_values[Own::kValueParts];

  __device__ __forceinline__ explicit LoadedFragments(const PageFragments<Slices>& page) {
#pragma unroll
    for (int i = 0; i < 2 * Own::kKeyChunks; ++i) all_keys[i % 2][i / 2] = page.keys(0, i % 2, i / 2);
    if constexpr (!kLatent) {
#pragma unroll
      for (int part = 0; part < Own::kValueParts; ++part) all_values[part] = page.values(0, part);
    }
  }
  __device__ __forceinline__ CachedEight keys(int, int n, int chunk) const { return all_keys[n][chunk]; }
  __device__ __forceinline__ CachedFour values(int, int part) const { return all_values[part]; }
};

// Of a matrix of 8 by 8, of which lane (g, t) has columns 2t and 2t + 1 in row g.
__device__ __forceinline__ Pair transposed(Pair x) {
#if LLMC_DTYPE == 0
  const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  const auto from_row = [&](int row) {
    const float even = __shfl_sync(~0u, x.x, 4 * row + g / 2), odd = __shfl_sync(~0u, x.y, 4 * row + g / 2);
    return g % 2 ? odd : even;
  };
  return {from_row(2 * t), from_row(2 * t + 1)};
#else
  unsigned out;
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;" : "=r"(out) : "r"(bits_as<unsigned>(x)));
  return bits_as<Pair>(out);
#endif
}

// Bytes of static shared memory, in a block of so many warps that attend to one page at a time.
template <int Slices, int Warps>
constexpr int kTeamBytes = Slices > 1 ? 2 * Warps * 2 * 32 * sizeof(float4) : 0;

using QueryRow = Eight[kParts + 4];  // in shared memory, padded against bank conflicts

// A warp's attention, its queries being in registers. The block has `Warps` warps.
template <int Slices, int Warps>
struct WarpAttention : OnlineSoftmax<Slice<Slices>::kValueParts> {
  using Own = Slice<Slices>;
  Pair queries[2 * Own::kKeyChunks][4];
  int turn = 0;  // which of two buffers add_up() uses next

  // The part of rows g and g + 8 that lane t gives to set_queries().
  static __device__ __forceinline__ int query_part(int chunk) { return 4 * Own::chunk(chunk) + threadIdx.x % 4; }

  // Of row g, or if `lower` of row g + 8.
  __device__ __forceinline__ void set_queries(int lower, int chunk, const Eight& dims) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      queries[2 * chunk + i / 2][i % 2 * 2 + lower] = Own::has_chunk(chunk) ? dims.pair[i] : pair_of(0, 0);
    }
  }

  // Of so many rows; the last stands in for any further ones.
  __device__ __forceinline__ void read_queries(const QueryRow* from, int rows) {
#pragma unroll
    for (int i = 0; i < 2 * Own::kKeyChunks; ++i) {
      const QueryRow& row = from[min(int(threadIdx.x % 32) / 4 + i % 2 * 8, rows - 1)];
      set_queries(i % 2, i / 2, load<Eight>(&row[query_part(i / 2)]));
    }
  }

  // The first of the two dims that the lane has in out[part]. Latent values come in the order of the keys' fragments.
  static __device__ __forceinline__ int out_dim(int part) {
    const int t = threadIdx.x % 4;
    return 8 * Own::kValueParts * Own::index() + (kLatent ? part / 4 * 32 + 8 * t + part % 4 * 2 : 8 * part + 2 * t);
  }

  // Attends to `Pages` pages, the first of which starts at KV index `begin`. The whole team calls it.
  template <int Pages, class Fragments>
  __device__ __forceinline__ void attend(const Attention& op, const Mask (&masks)[2], int begin,
                                         const Fragments& pages) {
    float scores[2 * Pages][4] = {};
#pragma unroll
    for (int chunk = 0; chunk < Own::kKeyChunks; ++chunk) {
#pragma unroll
      for (int n = 0; n < 2 * Pages; ++n) {
        const Eight keys = widened_eight(pages.keys(n / 2, n % 2, chunk));
        mma(scores[n], queries[2 * chunk], keys.pair[0], keys.pair[1]);
        mma(scores[n], queries[2 * chunk + 1], keys.pair[2], keys.pair[3]);
      }
    }
    if constexpr (Slices > 1) add_up(scores);
    const int own = threadIdx.x % 4 * 4;
    this->weigh(op, masks, begin, scores,
                [&](int n, int second) { return own + (n / 2 * kPageTokens + n % 2 * 2 + second); });
    this->rescale_out();
#pragma unroll
    for (int page = 0; page < Pages; ++page) {
      Pair probabilities[4];
      as_a_fragment(scores + 2 * page, probabilities);
#pragma unroll
      for (int part = 0; part < Own::kValueParts; ++part) {
        if constexpr (kLatent) {
          const auto values = [&](int n) {
            return transposed(widened_eight(pages.keys(page, n, part / 4)).pair[part % 4]);
          };
          mma(this->out[part], probabilities, values(0), values(1));
        } else {
          const Four values = widened_four(pages.values(page, part));
          mma(this->out[part], probabilities, values.pair[0], values.pair[1]);
        }
      }
    }
  }

  // Of so many rows, after reduce_row_sums().
  __device__ __forceinline__ void write_partials(Partial* to, int rows) const {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int lower = 0; lower < 2; ++lower) {
      if (lane / 4 + 8 * lower >= rows) break;
      Partial& partial = to[lane / 4 + 8 * lower];
#pragma unroll
      for (int part = 0; part < Own::kValueParts; ++part) {
        const float* two = this->out[part] + 2 * lower;
        *reinterpret_cast<float2*>(partial.out + out_dim(part)) = {two[0], two[1]};
      }
      if (lane % 4 == 0 && Own::index() == 0)
        partial.row_max = this->row_max[lower], partial.row_sum = this->row_sum[lower];
    }
  }

 private:
  // Every warp of the team gets the same sums. With two buffers, one barrier is enough: nobody writes to a buffer again
  // before all have passed the barrier in between.
  __device__ __forceinline__ void add_up(float (&scores)[2][4]) {
    __shared__ float4 buffers[2][Warps][2][32];
    const int lane = threadIdx.x % 32;
    float4(*const terms)[2][32] = buffers[turn] + Own::team() * Slices;
    turn ^= 1;
#pragma unroll
    for (int n = 0; n < 2; ++n) terms[Own::index()][n][lane] = {scores[n][0], scores[n][1], scores[n][2], scores[n][3]};
    asm volatile("bar.sync %0, %1;" ::"r"(1 + Own::team()), "n"(32 * Slices) : "memory");
#pragma unroll
    for (int n = 0; n < 2; ++n) {
      float4 sum = terms[0][n][lane];
#pragma unroll
      for (int slice = 1; slice < Slices; ++slice) {
        const float4 term = terms[slice][n][lane];
        sum = {sum.x + term.x, sum.y + term.y, sum.z + term.z, sum.w + term.w};
      }
      scores[n][0] = sum.x, scores[n][1] = sum.y, scores[n][2] = sum.z, scores[n][3] = sum.w;
    }
  }
};

}  // namespace llmc::LLMC_STACK
