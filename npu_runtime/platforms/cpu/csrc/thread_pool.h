// Persistent threads for parallel loops that last microseconds.
//
// Each thread owns a contiguous share of a loop, so its memory reads are sequential, and then helps the
// others. A loop ends when its tasks are done, not when every thread has shown up: a thread that lost its
// core delays nobody unless it holds a task. Idle workers spin briefly and then sleep.
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <thread>
#include <vector>

#include "lookahead.h"

namespace npu {

// Enough for threads of unequal speed to finish together.
constexpr int64_t kTasksPerThread = 8;

struct Range {
  int64_t begin, end;
  int64_t size() const { return end - begin; }
};

// Part `index`, when `total` is cut into `parts` of nearly equal size.
inline Range part_of(int64_t total, int64_t parts, int64_t index) {
  return {total * index / parts, total * (index + 1) / parts};
}

class ThreadPool {
 public:
  // The thread that calls `parallel_for` is one of the `threads`. One caller at a time.
  explicit ThreadPool(int threads);
  ~ThreadPool();

  int threads() const { return static_cast<int>(shares_.size()); }

  void expect(const Streams& streams) { lookahead_.announce(streams); }

  template <class Task>
  void parallel_for(int64_t count, const Task& task) {
    if (count <= 1 || threads() == 1) {
      for (int64_t index = 0; index < count; ++index) task(index);
      return;
    }
    run(count, &task,
        [](const void* context, int64_t index) { (*static_cast<const Task*>(context))(index); });
  }

 private:
  using Function = void (*)(const void* context, int64_t index);

  struct alignas(128) Share {
    std::atomic<int64_t> unclaimed{0};
    // These three may be read only while holding a claim, which keeps the next loop from starting.
    int64_t end = 0;
    Function function = nullptr;
    const void* context = nullptr;
    std::atomic<bool> asleep{false};
    std::mutex mutex;
    std::condition_variable wake;
    alignas(128) Lookahead::Cursor cursor;
  };

  void run(int64_t count, const void* context, Function function);
  // A task that throws ends the process: other threads would still be using its loop.
  void work(int thread) noexcept;
  void wait_for_work(int thread);
  int64_t first_task(int thread, int64_t count) const;
  template <class Condition>
  bool spin_until(int thread, Condition condition);
  static void wake(Share& share);

  std::vector<Share> shares_;
  std::vector<std::thread> workers_;
  std::atomic<bool> stopping_{false};
  alignas(128) std::atomic<int64_t> unfinished_{0};
  Lookahead lookahead_;
};

// Scratch memory of the calling thread, valid until it asks for the same type again.
template <class T>
T* scratch(int64_t count) {
  struct alignas(kCacheLine) Line {
    char bytes[kCacheLine];
  };
  thread_local std::vector<Line> memory;
  const size_t lines = count * sizeof(T) / sizeof(Line) + 1;
  if (memory.size() < lines) memory.resize(lines);
  return reinterpret_cast<T*>(memory.data());
}

}  // namespace npu
