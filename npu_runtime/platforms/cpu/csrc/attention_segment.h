// A segment of a sequence's context: where its keys and values lie.
#pragma once

#include "head_cache.h"
#include "tile.h"

namespace npu {

constexpr int64_t kSegmentKeys = 256;
constexpr int64_t kSegmentRuns = kSegmentKeys / kLanes;
// A tile scores several runs at once, and so may go past a segment's end.
constexpr int64_t kPaddedRuns = kSegmentRuns + tile_panels(1);
// The distance between the scores of two rows.
constexpr int64_t kScoresStride = kPaddedRuns * kLanes;

// The units of this size that a range touches.
constexpr Range units_of(Range range, int64_t unit) {
  return {range.begin / unit, ceil_div(range.end, unit)};
}

// Rows of four-byte words.
struct WordRows {
  float* start;
  int64_t stride;

  float* operator[](int64_t row) const { return start + row * stride; }
  WordRows from(int64_t row) const { return {start + row * stride, stride}; }
};

// The part of `positions` that lies in segment `index`, counted from that segment's start.
constexpr Range tokens_in_segment(Range positions, int64_t index) {
  const int64_t start = index * kSegmentKeys;
  return {std::max<int64_t>(positions.begin - start, 0), std::min(positions.end - start, kSegmentKeys)};
}

struct Segment {
  // Follows a sequence's blocks for the part of `positions` that lies in segment `index`.
  NPU_NOINLINE void locate(const HeadCache& cache, const int32_t* blocks, Range positions, int64_t index) {
    tokens = tokens_in_segment(positions, index);
    runs = units_of(tokens, kLanes);
    const int64_t runs_per_block = cache.block_size() / kLanes;
    const int64_t first_run = index * kSegmentRuns + runs.begin;
    const int32_t* block = blocks + first_run / runs_per_block;
    int64_t run_in_block = first_run % runs_per_block;
    for (int64_t run = runs.begin; run < runs.end; ++run) {
      keys[run] = cache.keys(*block * runs_per_block + run_in_block);
      values[run] = cache.values(*block * runs_per_block + run_in_block);
      if (++run_in_block == runs_per_block) {
        run_in_block = 0;
        ++block;
      }
    }
    pad_keys();
  }

  void pad_keys() {
    std::fill(keys, keys + runs.begin, keys[runs.begin]);
    std::fill(keys + runs.end, keys + kPaddedRuns, keys[runs.end - 1]);
  }

  // Copies a panel of bfloat16 values, with zeros for the slots outside `tokens`. Those slots may hold
  // anything, and a weight of zero would not cancel a NaN.
  NPU_NOINLINE void copy_clean_values(BFloat16* to, int64_t run, int64_t panel) const {
    const auto is_used = [&](int64_t token) { return token >= tokens.begin && token < tokens.end; };
    const BFloat16* const from = static_cast<const BFloat16*>(values[run]) + panel * kSquare;
    if (is_used(run * kLanes) && is_used((run + 1) * kLanes - 1)) {
      std::memcpy(to, from, kSquare * sizeof(BFloat16));
      return;
    }
    for (int row = 0; row < kLanes; row += 2) {
      const int64_t token = run * kLanes + row;
      const uint32_t mask = (is_used(token) ? 0xffffu : 0) | (is_used(token + 1) ? 0xffff0000u : 0);
      NPU_UNROLL
      for (int i = 0; i < 2 * kLanes; i += 2 * kRegisterLanes) {
        const Words pairs = read_unaligned<Words>(from + row * kLanes + i) & mask;
        std::memcpy(to + row * kLanes + i, &pairs, sizeof(pairs));
      }
    }
  }

  // The tokens that any row of the task sees, counted from the segment's start, and the runs that hold them.
  Range tokens, runs;
  // Outside `runs`, the keys repeat the nearest run and the values are not set.
  void* keys[kPaddedRuns];
  void* values[kSegmentRuns];
};

}  // namespace npu
