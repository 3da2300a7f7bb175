// Fetches the KV cache from memory ahead of attention's products.
//
// Decoding is bound by memory, and the hardware cannot predict a block table. So the products fetch as many
// bytes as they read, from a queue of runs that stays a fixed distance ahead of them. They fetch from four
// runs in turn, line by line, since memory serves several streams faster than one.
#pragma once

#include "latent_segment.h"

namespace npu {

class RunQueue {
 public:
  static constexpr int kStreams = 4;

  // Where the next bytes of each stream lie.
  struct Cursor {
    const void* const* runs;
    int64_t offset;

    // Treats the streams as pieces of `PieceBytes` that alternate, and fetches the piece with this index.
    template <int64_t PieceBytes>
    NPU_INLINE void fetch(uint64_t index) const {
      prefetch_closely(runs[index % kStreams], offset + index / kStreams * PieceBytes);
    }
  };

  // Starts the queue with a segment, ahead of its products. The runs that this skips were fetched during the
  // segment before, unless a task starts here.
  NPU_NOINLINE void restart(const Segment& segment, const HeadCache& cache, bool starts_task) {
    end_ = 0;
    taken_ = 0;
    add(segment, cache);
    for (next_ = 0; next_ < std::min(kGroupsAhead, end_); ++next_) {
      if (starts_task) fetch_all({groups_[next_].runs, 0}, groups_[next_].run_bytes);
    }
  }

  // Adds a segment's runs in the order in which they are read.
  NPU_NOINLINE void add(const Segment& segment, const HeadCache& cache) {
    add_runs(segment.keys, segment.runs, cache.key_run_bytes());
    if (cache.has_values()) add_runs(segment.values, segment.runs, cache.value_run_bytes());
  }

  // Latents are all read before their products begin. So the queue holds only the segment after the one that
  // is being multiplied, with each token as a run of its own.
  NPU_NOINLINE void restart(const LatentSegment& next, const HeadCache& cache) {
    end_ = 0;
    next_ = 0;
    taken_ = 0;
    add_runs(next.latents(), next.tokens(), cache.latent_bytes());
  }

  // Hands out this many bytes for the caller to fetch. An empty queue repeats addresses that are cached.
  NPU_INLINE Cursor take(int64_t bytes) {
    if (next_ == end_) return {groups_[0].runs, 0};
    const Group& group = groups_[next_];
    const Cursor cursor{group.runs, taken_};
    taken_ += bytes / kStreams;
    if (const int64_t rest = group.run_bytes - taken_; rest < bytes / kStreams) {
      fetch_all({group.runs, taken_}, rest);
      taken_ = 0;
      ++next_;
    }
    return cursor;
  }

  NPU_INLINE void fetch(int64_t bytes) {
    if (next_ < end_) fetch_all(take(bytes), bytes / kStreams);
  }

 private:
  static constexpr int64_t kGroupsAhead = 2;

  struct Group {
    const void* runs[kStreams];
    int64_t run_bytes;
  };

  static NPU_INLINE void fetch_all(Cursor cursor, int64_t bytes_each) {
    for (int64_t offset = cursor.offset; offset < cursor.offset + bytes_each; offset += kCacheLine) {
      NPU_UNROLL
      for (int i = 0; i < kStreams; ++i) prefetch_closely(cursor.runs[i], offset);
    }
  }

  // A last group of fewer runs repeats the last run.
  void add_runs(void* const* starts, Range runs, int64_t run_bytes) {
    for (int64_t first = runs.begin; first < runs.end; first += kStreams) {
      Group& group = groups_[end_++];
      group.run_bytes = run_bytes;
      for (int i = 0; i < kStreams; ++i) group.runs[i] = starts[std::min(first + i, runs.end - 1)];
    }
  }

  // The latents of one segment, which are more than the keys and the values of two.
  Group groups_[kSegmentKeys / kStreams];
  int64_t end_ = 0, next_ = 0;
  // How far each run of the next group has been handed out.
  int64_t taken_ = 0;
};

}  // namespace npu
