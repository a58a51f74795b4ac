// A mixture of experts. A pair is a token with one of its experts; pairs are sorted by expert and multiplied in tiles.
//
// `up` is shared out by expert and by group of outputs, and leaves each group encoded for `down`. `down` is shared out
// by strip: one thread adds all of a strip's terms to `out`, from the lowest expert to the highest. So no term is
// stored, and a token's sum has the same order in any batch.
#include <utility>

#include "linear.h"
#include "norm.h"
#include "pool.h"
#include "router.h"
#include "vector_math.h"

namespace llmc {
namespace {

constexpr int kSerialLogits = 512;  // so few are routed faster than they are handed out
constexpr int kItemsPerThread = 8;  // of `down`: fewer are read in longer runs, and more are shared more evenly
constexpr int kLaterLegs = 8;       // enough for the prefetcher, even if a leg is one short strip

struct Pair {
  int token;
  float weight;
};

// Some tiles of one expert's pairs, few enough for their inputs to stay in the cache while its strips pass.
struct Panel {
  int expert, first_pair;
  Split tiles;  // of its pairs
};

// One matrix of every expert, and the pairs' inputs to it.
struct Projection {
  const Matrix weight;
  const float* const bias;
  const Multiplier multiplier;
  const int strips, blocks, block_bytes;  // of one expert; of one pair's inputs
  const int64_t token_bytes;
  char* const inputs;

  Projection(const Matrix& matrix, const float* bias, int experts, int pairs, Scratch& scratch)
      : weight(matrix),
        bias(bias),
        multiplier(multiplier_for(matrix)),
        strips(matrix.rows / experts / kStripRows),
        blocks(matrix.columns / kColumnTile),
        block_bytes(input_block_bytes(matrix)),
        token_bytes(int64_t(blocks) * block_bytes),
        inputs(scratch.take<char>(pairs * token_bytes)) {}

  const char* strip(int expert, int index) const {
    return weight.data + (int64_t(expert) * strips + index) * weight.strip_bytes();
  }
  const float* strip_bias(int expert, int index) const {
    return bias ? bias + (int64_t(expert) * strips + index) * kStripRows : nullptr;
  }
  char* tile_inputs(int first_pair) const { return inputs + first_pair * token_bytes; }
};

LLMC_ALWAYS Floats biased(const float* sums, const float* bias, int row) {
  return bias ? load(sums + row) + load(bias + row) : load(sums + row);
}

class Mixture {
 public:
  Mixture(const Experts& op, Scratch& scratch)
      : op_(op),
        top_k_(op.router.top_k),
        up_(op.up, op.up_bias, op.router.experts, op.tokens * top_k_, scratch),
        down_(op.down, op.down_bias, op.router.experts, op.tokens * top_k_, scratch),
        tile_tokens_(smaller(up_.multiplier.tile_tokens, down_.multiplier.tile_tokens)),
        group_strips_(op.gated ? 2 : 1),
        one_input_(op.tokens == 1 && !op.permutation),
        routes_(scratch.take<Route>(op.tokens * top_k_)),
        places_(scratch.take<Place>(op.tokens * top_k_)),
        pairs_(scratch.take<Pair>(op.tokens * top_k_)),
        panels_(scratch.take<Panel>(op.tokens * top_k_)) {}

  void run() {
    parallel_for(op_.tokens, ceil_div(kSerialLogits, op_.router.experts),
                 [&](int token) { route_token(op_.router, token, routes_ + token * top_k_); });
    sort_pairs();
    parallel_for(op_.tokens, ceil_div(kSerialColumns, op_.up.columns), [&](int token) {
      gather_input(token);
      start_output(token);
    });

    fetch_when_idle({down_.strip(panels_[0].expert, 0), down_.strips * op_.down.strip_bytes()});
    run_up();
    run_down();
  }

 private:
  // Where a pair is: its tile, and its index there.
  struct Place {
    int first_pair;
    int16_t tokens, index;
  };

  // A counting sort, which also cuts each expert's pairs into panels and tiles.
  void sort_pairs() {
    const int experts = op_.router.experts, count = op_.tokens * top_k_;
    int next[kMaxExperts];
    memset(next, 0, experts * sizeof *next);
    for (int i = 0; i < count; ++i) ++next[routes_[i].expert];
    const int most = panel_tiles(larger(up_.token_bytes, down_.token_bytes), {tile_tokens_}) * tile_tokens_;
    for (int expert = 0, first = 0; expert < experts; ++expert) {
      const int pairs = std::exchange(next[expert], first);
      if (!pairs) continue;
      const Split panels(pairs, most);
      for (int i = 0; i < panels.parts; ++i) {
        panels_[panel_count_++] = {expert, first + panels.start(i), Split(panels.size(i), tile_tokens_)};
      }
      first += pairs;
    }
    for (const Panel* panel = panels_; panel < panels_ + panel_count_; ++panel) {
      for (int tile = 0; tile < panel->tiles.parts; ++tile) {
        const int first = panel->first_pair + panel->tiles.start(tile);
        const int16_t tokens = panel->tiles.size(tile);
        for (int16_t index = 0; index < tokens; ++index) places_[first + index] = {first, tokens, index};
      }
    }
    for (int token = 0; token < op_.tokens; ++token) {
      for (Route* route = routes_ + token * top_k_; route < routes_ + (token + 1) * top_k_; ++route) {
        route->pair = next[route->expert]++;
        pairs_[route->pair] = {token, route->weight};
      }
    }
  }

  // Norms a token and puts it in its tiles. It is encoded once, unless each expert has an order of its own.
  void gather_input(int token) const {
    float* normed = static_cast<float*>(__builtin_alloca(op_.width * sizeof(float)));
    normalize_row(op_.x + int64_t(token) * op_.width, op_.width, op_.norm, normed);
    if (one_input_) return encode_input(normed, op_.width, nullptr, op_.up, up_.inputs, 1);
    char* encoded = static_cast<char*>(__builtin_alloca(up_.token_bytes));
    if (!op_.permutation) encode_input(normed, op_.width, nullptr, op_.up, encoded, 1);
    for (const Route* route = routes_ + token * top_k_; route < routes_ + (token + 1) * top_k_; ++route) {
      const Place place = places_[route->pair];
      char* to = up_.tile_inputs(place.first_pair) + place.index * up_.block_bytes;
      if (op_.permutation) {
        encode_input(normed, op_.width, op_.permutation + route->expert * op_.up.columns, op_.up, to, place.tokens);
      } else if (!takes_int8(op_.up)) {
        copy_blocks<FloatBlock>(encoded, to, place.tokens);
      } else if (op_.up.group == kGroup) {
        copy_blocks<Int8Block<kGroup>>(encoded, to, place.tokens);
      } else {
        copy_blocks<Int8Block<kGroup / 2>>(encoded, to, place.tokens);
      }
    }
  }

  template <class Block>
  void copy_blocks(const char* from, char* to, int stride) const {
    for (int i = 0; i < up_.blocks; ++i)
      memcpy(to + i * stride * sizeof(Block), from + i * sizeof(Block), sizeof(Block));
  }

  // Writes the terms that no routed expert has a part in.
  void start_output(int token) const {
    const int64_t start = int64_t(token) * op_.width;
    const Floats gate = splat(shared_weight(op_.router, token));
    for (int i = 0; i < op_.width; i += kLanes) {
      Floats value = op_.residual ? load_first(op_.residual + start + i, op_.width - i) : Floats{};
      if (op_.shared) value = fma(load_first(op_.shared + start + i, op_.width - i), gate, value);
      store_first(op_.out + start + i, value, op_.width - i);
    }
  }

  // An item is one group of a panel's outputs.
  void run_up() const {
    const int groups = down_.blocks * kBlockGroups;
    const uint32_t expert_bytes = up_.strips * op_.up.strip_bytes();
    parallel_runs(panel_count_ * groups, [&](int item, int end, int expected_end) {
      for (; item < end; ++item) {
        const Panel* panel = panels_ + item / groups;
        const int last = expected_end - item / groups * groups;  // counted from this panel's first group
        const char* weights_end = up_.strip(panel->expert, smaller(last * group_strips_, up_.strips));
        const char* next = last > groups ? up_.strip(panel[1].expert, 0) : nullptr;
        multiply_up(*panel, item % groups, {weights_end, &next, next != nullptr, expert_bytes});
      }
    });
  }

  // An item is a few strips of `out`, and has a leg of the itinerary for each panel.
  void run_down() const {
    const int length = ceil_div(down_.strips, kItemsPerThread * pool_threads());
    const uint32_t leg_bytes = length * op_.down.strip_bytes();
    parallel_runs(ceil_div(down_.strips, length), [&](int begin, int end, int expected_end) {
      for (int leg = begin * panel_count_; leg < end * panel_count_; ++leg) {
        const Panel& panel = panels_[leg % panel_count_];
        const int first = leg / panel_count_ * length, last = smaller(first + length, down_.strips);
        const char* later[kLaterLegs];
        const uint32_t legs = smaller(kLaterLegs, expected_end * panel_count_ - leg - 1);
        for (int i = 0, index = leg % panel_count_, strip = first; i < int(legs); ++i) {
          if (++index == panel_count_) index = 0, strip += length;
          later[i] = down_.strip(panels_[index].expert, strip);
        }
        const Itinerary itinerary{down_.strip(panel.expert, last), later, legs, leg_bytes};
        for (int strip = first; strip < last; ++strip) {
          multiply_down(panel, strip, itinerary, (uint32_t(leg) * length + strip - first) * down_.blocks);
        }
      }
    });
  }

  Floats activated(const float* sums, const float* bias, int row) const {
    const Floats gate = biased(sums, bias, row);
    if (!op_.gated) return activate(gate, op_.activation);
    const Floats up = biased(sums, bias, row + kStripRows / 2);
    if (op_.limit == 0) return activate(gate, op_.activation) * up;
    const Floats limit = splat(op_.limit), capped = smaller(limit, gate);
    return capped * sigmoid(1.702f * capped) * (larger(-limit, smaller(limit, up)) + 1.f);
  }

  // Makes one group of the panel's inputs to `down`. Those that `up` has no rows for are 0.
  void multiply_up(const Panel& panel, int group, const Itinerary& itinerary) const {
    alignas(kCacheLine) float sums[kMaxTileTokens][kStripRows], outputs[kMaxTileTokens][kGroup];
    const int strip_outputs = kGroup / group_strips_;
    for (int pass = 0, passes = panel.tiles.parts; pass < passes; ++pass) {
      const int first = panel.first_pair + panel.tiles.start(pass), tokens = panel.tiles.size(pass);
      for (int part = 0, strip = group * group_strips_; part < group_strips_; ++part, ++strip) {
        const bool exists = strip < up_.strips;
        if (exists) {
          const uint32_t position = (uint32_t(&panel - panels_) * up_.strips + strip) * up_.blocks;
          up_.multiplier.multiply({up_.strip(panel.expert, strip), up_.tile_inputs(one_input_ ? 0 : first), up_.blocks,
                                   tokens, pass, passes, itinerary, position, sums});
        }
        const float* bias = exists ? up_.strip_bias(panel.expert, strip) : nullptr;
        for (int t = 0; t < tokens; ++t) {
          for (int i = 0; i < strip_outputs; i += kLanes) {
            store(outputs[t] + part * strip_outputs + i, exists ? activated(sums[t], bias, i) : Floats{});
          }
        }
      }
      char* blocks = down_.tile_inputs(first) + int64_t(group / kBlockGroups) * tokens * down_.block_bytes;
      for (int t = 0; t < tokens; ++t) {
        encode_group(outputs[t], op_.down, group % kBlockGroups, blocks + t * down_.block_bytes);
      }
    }
  }

  // Adds the panel's terms to one strip of `out`.
  void multiply_down(const Panel& panel, int strip, const Itinerary& itinerary, uint32_t position) const {
    alignas(kCacheLine) float sums[kMaxTileTokens][kStripRows];
    const int count = smaller(kStripRows, op_.width - strip * kStripRows);
    const float* bias = down_.strip_bias(panel.expert, strip);
    const auto output = [&](const Pair& pair) {
      return op_.out + int64_t(pair.token) * op_.width + strip * kStripRows;
    };
    for (int pass = 0, passes = panel.tiles.parts; pass < passes; ++pass) {
      const int first = panel.first_pair + panel.tiles.start(pass), tokens = panel.tiles.size(pass);
      const Pair* pairs = pairs_ + first;
      for (int t = 0; t < tokens; ++t) {
        for (int i = 0; i < kStripRows; i += kCacheLine / sizeof(float)) __builtin_prefetch(output(pairs[t]) + i, 1);
      }
      down_.multiplier.multiply({down_.strip(panel.expert, strip), down_.tile_inputs(first), down_.blocks, tokens, pass,
                                 passes, itinerary, position, sums});
      for (int t = 0; t < tokens; ++t) {
        float* out = output(pairs[t]);
        const Floats weight = splat(pairs[t].weight);
        for (int i = 0; i < count; i += kLanes) {
          store_first(out + i, fma(biased(sums[t], bias, i), weight, load_first(out + i, count - i)), count - i);
        }
      }
    }
  }

  const Experts& op_;
  const int top_k_;
  const Projection up_, down_;
  const int tile_tokens_;
  const int group_strips_;  // strips of `up` to a group of its outputs
  const bool one_input_;    // every expert reads the first pair's input to `up`
  Route* const routes_;     // [tokens][top_k]
  Place* const places_;     // of the pairs
  Pair* const pairs_;
  Panel* const panels_;
  int panel_count_ = 0;
};

}  // namespace

void experts(const Experts& op, Scratch scratch) {
  if (op.width > kMaxWidth) throw std::runtime_error("a matrix is too wide for the CPU kernels");
  if (op.router.experts > kMaxExperts || op.router.top_k < 1 || op.router.top_k > op.router.experts) {
    throw std::runtime_error("a router has too many experts, or a top_k that they cannot fill");
  }
  if (op.tokens) Mixture(op, scratch).run();
}

}  // namespace llmc
