// Packing matrices, dequantizing them, and looking up embeddings in them.
#include <type_traits>

#include "matrix.cuh"

namespace llmc {
namespace {

constexpr int kWarps = 4;

// In these kernels a warp has one tile: of band blockIdx.x, and this column tile.
__device__ int own_tile() { return blockIdx.y * kWarps + threadIdx.x / 32; }
dim3 tile_grid(int bands, const Matrix& matrix) { return dim3(bands, ceil_div(matrix.columns / kColumnTile, kWarps)); }

template <class Tile>
__global__ void pack_tiles(Matrix into, const uint8_t* codes, const Real* scales, const Real* zeros) {
  constexpr int kBits = Tile::kBits;
  pdl_wait();
  const int tile = own_tile(), lane = threadIdx.x % 32;
  const typename Tile::Reader place(into, blockIdx.x);
  if (tile >= place.tiles) return;
  const int64_t upper = int64_t(blockIdx.x * kBandRows + lane / 4) * into.columns + tile * kColumnTile + lane % 4 * 16;
  const int64_t lower = upper + 8 * into.columns;

  Tile packed{};
#pragma unroll
  for (int n = 0; n < 32; ++n) {
    const int step = n / 8, i = n / 2 % 4, second = n % 2;
    const int64_t bit = ((i % 2 ? lower : upper) + 4 * step + i / 2 * 2 + second) * kBits;
    const unsigned two_bytes = codes[bit / 8] | codes[(bit + kBits - 1) / 8] << 8;
    packed.put(step, i, second, two_bytes >> bit % 8 & ((1 << kBits) - 1));
  }
  const unsigned* const words = packed.words;
#pragma unroll
  for (int i = 0; i + 4 <= kBits; i += 4) {
    store(place.codes + tile * Tile::kCodeBytes + i * 128, uint4{words[i], words[i + 1], words[i + 2], words[i + 3]});
  }
#pragma unroll
  for (int i = kBits / 4 * 4; i < kBits; ++i) place.odd_word(tile, i) = words[i];
  if (lane % Tile::kScaleLanes) return;
  const int64_t first = upper / Tile::kGroupSize, second = lower / Tile::kGroupSize;
  const auto offset = [&](int64_t group) { return ((1 << kBits) / 2 - float(zeros[group])) * float(scales[group]); };
  place.scales[tile * Tile::kScalePairs] = Pair{scales[first], scales[second]};
  if (zeros) place.scales[(place.tiles + tile) * Tile::kScalePairs] = pair_of(offset(first), offset(second));
}

template <class Tile>
__global__ void dequantize_kernel(Matrix matrix, Real* out) {
  pdl_launch_dependents();
  const int tile = min(own_tile(), matrix.columns / kColumnTile - 1), lane = threadIdx.x % 32;
  const Tile weights = typename Tile::Reader(matrix, blockIdx.x)[tile];
  pdl_wait();
  // A lane's values pass through shared memory, so that each store of the warp fills whole sectors.
  __shared__ Eight staged[kWarps][kBandRows][9];
  auto& mine = staged[threadIdx.x / 32];
#pragma unroll
  for (int lower = 0; lower < 2; ++lower) {
    Eight row[2];
    unpack_row(weights, lower, row);
    store(&mine[lane / 4 + 8 * lower][lane % 4 * 2], row[0]);
    store(&mine[lane / 4 + 8 * lower][lane % 4 * 2 + 1], row[1]);
  }
  __syncwarp();
#pragma unroll
  for (int row = lane / 8; row < kBandRows; row += 4) {
    const int64_t at = int64_t(blockIdx.x * kBandRows + row) * matrix.columns + tile * kColumnTile + lane % 8 * 8;
    store(out + at, load<Eight>(&mine[row][lane % 8]));
  }
}

// Here blockIdx.x is a token, and the four lanes that hold its row write it.
template <class Tile>
__global__ void embed_rows(Embed op) {
  pdl_launch_dependents();
  pdl_wait();
  const int tile = own_tile(), lane = threadIdx.x % 32;
  int id = op.ids[blockIdx.x];
  if (id < 0) id = op.last_tokens[-1 - id];
  const bool held = id >= op.first_id && id < op.first_id + op.id_count;
  const int row = held ? id - op.first_id : 0;
  if (tile * kColumnTile >= op.width || lane / 4 != row % 8) return;
  const Tile weights = typename Tile::Reader(op.table, row / kBandRows)[tile];
#pragma unroll
  for (int i = 0; i < 16; ++i) {
    const int column = tile * kColumnTile + lane % 4 * 16 + i;
    if (column >= op.width) break;
    const float upper = weights.exact(i / 4, i & 2, i % 2), lower = weights.exact(i / 4, (i & 2) + 1, i % 2);
    float value = held ? op.scale * (row % kBandRows < 8 ? upper : lower) : 0.f;
    if (op.replacements && id >= op.vocab) value = op.replacements[int64_t(id - op.vocab) * op.width + column];
    const int64_t at = int64_t(blockIdx.x) * op.width + column;
    op.out[at] = value + (op.residual ? op.residual[at] : 0.f);
  }
}

}  // namespace

void pack(const Matrix& into, const void* values, const void* scales, const void* zeros) {
  with_tile(into, [&](auto kind) {
    using Tile = typename decltype(kind)::Type;
    if constexpr (std::is_same_v<Tile, DenseTile>) {
      copy(into.data, values, into.rows / kStripRows * into.strip_bytes());
    } else {
      launch<pack_tiles<Tile>>(tile_grid(into.rows / kBandRows, into), 32 * kWarps, 0, into,
                               static_cast<const uint8_t*>(values), static_cast<const Real*>(scales),
                               static_cast<const Real*>(zeros));
    }
  });
  check(cudaStreamSynchronize(stream), "packing weights");  // with PDL, kernels read weights before pdl_wait()
}

void dequantize(const Matrix& matrix, Real* out) {
  with_tile(matrix, [&](auto kind) {
    using Tile = typename decltype(kind)::Type;
    launch<dequantize_kernel<Tile>>(tile_grid(matrix.rows / kBandRows, matrix), 32 * kWarps, 0, matrix, out);
  });
}

void embed(const Embed& op) {
  with_tile(op.table, [&](auto kind) {
    launch<embed_rows<typename decltype(kind)::Type>>(tile_grid(op.tokens, op.table), 32 * kWarps, 0, op);
  });
}

}  // namespace llmc
