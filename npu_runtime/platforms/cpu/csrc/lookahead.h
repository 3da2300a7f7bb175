// A core's share of the memory bandwidth is lost while it waits. So waiting threads fetch the weights that
// they will read next.
#pragma once

#include <atomic>
#include <cstdint>

namespace npu {

constexpr int64_t kCacheLine = 64;

// What a loop will read: `count` streams that lie end to end, each cut evenly among its tasks.
struct Streams {
  const void* start;
  int64_t count, bytes_each, tasks;
};

// A reader may see parts of two announcements. That only wastes some fetches, which never fault.
class alignas(128) Lookahead {
 public:
  // One thread's progress.
  struct Cursor {
    uintptr_t announced = 0, next = 0, end = 0;
    int64_t count = 0, spacing = 0;
  };

  void announce(const Streams& streams) {
    count_.store(streams.count, std::memory_order_relaxed);
    bytes_each_.store(streams.bytes_each, std::memory_order_relaxed);
    tasks_.store(streams.tasks, std::memory_order_relaxed);
    start_.store(reinterpret_cast<uintptr_t>(streams.start), std::memory_order_release);
  }

  // A few lines, from the task that `first_task(tasks)` names on.
  template <class FirstTask>
  void fetch_some(Cursor& cursor, FirstTask first_task) const {
    if (const uintptr_t start = start_.load(std::memory_order_acquire); start != cursor.announced) {
      const int64_t count = count_, spacing = bytes_each_, tasks = tasks_;
      const uintptr_t first = start + spacing * first_task(tasks) / tasks;
      cursor = {start, first, first + kMostBytes / count, count, spacing};
    }
    for (int line = 0; line < kLinesAtOnce && cursor.next < cursor.end; ++line, cursor.next += kCacheLine) {
      for (int64_t stream = 0; stream < cursor.count; ++stream) {
        __builtin_prefetch(reinterpret_cast<const void*>(cursor.next + stream * cursor.spacing), 0, 2);
      }
    }
  }

 private:
  // Half of a small L2 cache.
  static constexpr int64_t kMostBytes = 256 << 10;
  static constexpr int kLinesAtOnce = 4;

  std::atomic<uintptr_t> start_{0};
  std::atomic<int64_t> count_{1}, bytes_each_{0}, tasks_{1};
};

}  // namespace npu
