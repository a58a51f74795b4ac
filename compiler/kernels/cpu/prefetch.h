// How a thread fetches weights before it multiplies them.
#pragma once

#include "simd.h"

namespace llmc {

constexpr int kPrefetchBytes = 8192;  // how far a single stream runs ahead

// The weights that a thread expects to read: those up to `end`, and then `legs` runs of `leg_bytes` each, which start
// at later[0], later[1] and so on. Fetching any others would waste bandwidth.
struct Itinerary {
  const char* end;
  const char* const* later = nullptr;
  uint32_t legs = 0, leg_bytes = 0;

  // Where the thread will be once it has read as far as `ahead`, or `otherwise` if it stops before that.
  const char* follow(const char* ahead, const char* otherwise) const {
    if (ahead < end) return ahead;
    const uint32_t beyond = ahead - end;
    return beyond < uint64_t(legs) * leg_bytes ? later[beyond / leg_bytes] + beyond % leg_bytes : otherwise;
  }
};

// Fetches a line at a time while a block is multiplied, in two stages: far ahead into the second-level cache, which can
// wait for more lines of memory at once than the first, and from there the next block.
//
// The processor's own prefetcher keeps more lines in flight if it sees several streams. So the itinerary is cut into
// segments, and each is fetched at 1 / kStreams of the speed of reading, while the kStreams before it are read.
template <int kBlockBytes>
class Prefetcher {
 public:
#ifdef LLMC_AVX512  // tuned on Zen 4, and the other on Zen 3
  static constexpr int kStreams = 1, kSegmentBlocks = (kPrefetchBytes + kBlockBytes / 2) / kBlockBytes;
#else
  static constexpr int kStreams = 3, kSegmentBlocks = 16;
#endif
  static constexpr int kLines = round_up(kBlockBytes / kCacheLine, kStreams);  // to fetch during a block

  // `position` counts blocks along the itinerary, from anywhere.
  Prefetcher(const char* block, uint32_t position, const Itinerary& itinerary)
      : near_(itinerary.follow(block + kBlockBytes, block)) {
    const int done = position % kSegmentBlocks;
    const char* segment = block - done * kBlockBytes;
    LLMC_UNROLL for (int stream = 0; stream < kStreams; ++stream) {
      const int fetched = ((kStreams - 1 - stream) * kSegmentBlocks + done) * kBlockBytes / kStreams;
      far_[stream] = itinerary.follow(segment + (stream + 1) * kSegmentBlocks * kBlockBytes + fetched, block);
    }
  }

  // The streams take turns by the line's number, which must be known at compile time. Calls should be evenly spread
  // over the arithmetic: on Zen 3, bursts of nine lines cost a sixth of the bandwidth.
  void fetch(int first_line, int end_line) {
    LLMC_UNROLL for (int line = first_line; line < end_line; ++line) {
      __builtin_prefetch(far_[line % kStreams], 0, 2);
      __builtin_prefetch(near_);
      far_[line % kStreams] += kCacheLine, near_ += kCacheLine;
    }
  }

 private:
  const char *far_[kStreams], *near_;
};

}  // namespace llmc
