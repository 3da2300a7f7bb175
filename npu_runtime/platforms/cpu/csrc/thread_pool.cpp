#include "thread_pool.h"

#include <algorithm>
#include <chrono>

namespace npu {
namespace {

// Longer than the host's work between two steps, so workers stay awake while a request runs.
constexpr auto kSpinBeforeSleep = std::chrono::milliseconds(2);
constexpr int kSpinsPerYield = 256;

}  // namespace

int64_t ThreadPool::first_task(int thread, int64_t count) const {
  return thread * (count / threads()) + std::min<int64_t>(thread, count % threads());
}

// Spins for a few microseconds, then offers the core to any other thread that wants it.
template <class Condition>
bool ThreadPool::spin_until(int thread, Condition condition) {
  for (int spin = 0; spin < kSpinsPerYield; ++spin) {
    if (condition()) return true;
    lookahead_.fetch_some(shares_[thread].cursor, [&](int64_t count) { return first_task(thread, count); });
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("isb");
#endif
  }
  std::this_thread::yield();
  return false;
}

ThreadPool::ThreadPool(int threads) : shares_(threads) {
  for (int thread = 1; thread < threads; ++thread) {
    workers_.emplace_back([this, thread] {
      while (!stopping_) {
        wait_for_work(thread);
        work(thread);
      }
    });
  }
}

ThreadPool::~ThreadPool() {
  stopping_ = true;
  for (Share& share : shares_) wake(share);
  for (std::thread& worker : workers_) worker.join();
}

void ThreadPool::run(int64_t count, const void* context, Function function) {
  unfinished_.store(count, std::memory_order_relaxed);
  for (int thread = 0; thread < threads() && thread < count; ++thread) {
    Share& share = shares_[thread];
    share.end = first_task(thread + 1, count);
    share.function = function;
    share.context = context;
    share.unclaimed = share.end - first_task(thread, count);
    if (share.asleep) wake(share);
  }
  work(0);
  while (!spin_until(0, [this] { return unfinished_.load(std::memory_order_acquire) == 0; })) {
  }
}

void ThreadPool::work(int thread) noexcept {
  int64_t finished = 0;
  for (int offset = 0; offset < threads(); ++offset) {
    Share& share = shares_[(thread + offset) % threads()];
    int64_t unclaimed = share.unclaimed.load(std::memory_order_relaxed);
    while (unclaimed > 0) {
      if (!share.unclaimed.compare_exchange_weak(unclaimed, unclaimed - 1)) continue;
      share.function(share.context, share.end - unclaimed);
      ++finished;
      --unclaimed;
    }
  }
  if (finished > 0) unfinished_.fetch_sub(finished, std::memory_order_release);
}

void ThreadPool::wait_for_work(int thread) {
  Share& share = shares_[thread];
  const auto wanted = [&] { return share.unclaimed > 0 || stopping_; };
  const auto deadline = std::chrono::steady_clock::now() + kSpinBeforeSleep;
  while (!spin_until(thread, wanted)) {
    if (std::chrono::steady_clock::now() < deadline) continue;
    // One wake-up is enough even if its tasks are gone by then: more loops follow at once.
    std::unique_lock lock(share.mutex);
    share.asleep = true;
    share.wake.wait(lock, [&] { return !share.asleep || wanted(); });
    share.asleep = false;
    return;
  }
}

void ThreadPool::wake(Share& share) {
  {
    std::lock_guard lock(share.mutex);
    share.asleep = false;
  }
  share.wake.notify_one();
}

}  // namespace npu
