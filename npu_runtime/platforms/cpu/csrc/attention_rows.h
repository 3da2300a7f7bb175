// The rows of a task: which keys each sees, its query, and its summary of the segments so far.
#pragma once

#include <cmath>

#include "attention_segment.h"
#include "head_encoding.h"

namespace npu {

constexpr int64_t kMostRowsPerTask = 96;

// Some rows of one sequence and one KV head. A row is one query head of one token.
struct AttentionTask {
  int64_t sequence, kv_head, first_row, rows;
  // The keys that any of the rows sees.
  Range positions;
  Range segments;
  // In sparse attention the rows are of one token, and `positions` are places in this list of its keys.
  const int32_t* chosen = nullptr;
  // Several tasks may share the rows, each with some of the segments. They then leave their summaries here,
  // as [segment, row], and the last to finish merges them all.
  float* shared_summaries = nullptr;
  std::atomic<int64_t>* unfinished_sharers = nullptr;
};

// A row's summary of some keys: its weighted values, then its largest score and the sum of its weights.
inline int64_t summary_size(const KvCache& cache) { return round_up(cache.head_size, kLanes) + kLanes; }

// The positions of the keys that the token at `position` attends to.
inline Range positions_seen(const PagedAttention& args, int64_t position) {
  return {args.window ? std::max<int64_t>(position + 1 - args.window, 0) : 0, position + 1};
}

class TaskRows {
 public:
  // The buffers have room for whole tiles.
  TaskRows(const PagedAttention& args, const AttentionTask& task, int64_t tile_rows)
      : args_(args), task_(task), summary_size_(summary_size(args.cache)), peak_at_(summary_size_ - kLanes) {
    const int64_t query_size = gathered_size(args.cache.head_size + args.cache.rope_size);
    const int64_t rows = round_up(task.rows, tile_rows);
    scores_ = {scratch<float>(tile_rows * kScoresStride + rows * (query_size + 2 * summary_size_)),
               kScoresStride};
    queries_ = {scores_[tile_rows], query_size};
    latest_ = {queries_[rows], summary_size_};
    merged_ = latest_.from(rows);
  }

  // One tile's scores, which become its weights.
  WordRows scores() const { return scores_; }
  WordRows queries() const { return queries_; }
  // The summaries of the current segment.
  WordRows latest() const { return latest_; }
  Range positions(int64_t row) const { return positions_[row]; }

  void set_softmax(int64_t row, float peak, float total) const {
    latest_[row][peak_at_] = peak;
    latest_[row][peak_at_ + 1] = total;
  }

  // Finds each row's keys and output, and copies its scaled query as floats.
  NPU_NOINLINE void prepare() {
    const int64_t head_size = args_.cache.head_size;
    const int64_t rope_size = args_.cache.rope_size;
    for_each_head(task_, [&](int64_t row, int64_t token, int64_t head) {
      gather_head(queries_[row], args_.query + token * args_.query_stride + head * head_size, head_size,
                  args_.query_rope + token * args_.query_rope_stride + head * rope_size, rope_size,
                  static_cast<float>(args_.scale));
      positions_[row] = task_.chosen ? task_.positions
                                     : positions_seen(args_, args_.batch.position_of(task_.sequence, token));
      outputs_[row] = args_.out + (token * args_.query_heads + head) * head_size;
      prefetch_range(outputs_[row], head_size * sizeof(float));
    });
  }

  // A KV head's queries lie far apart, so the hardware does not fetch them ahead.
  NPU_NOINLINE void prefetch_queries(const AttentionTask& task) const {
    const int64_t head_size = args_.cache.head_size;
    for_each_head(task, [&](int64_t, int64_t token, int64_t head) {
      prefetch_range(args_.query + token * args_.query_stride + head * head_size, head_size * sizeof(float));
    });
  }

  NPU_NOINLINE void finish_segment(int64_t segment) {
    if (task_.shared_summaries) {
      std::copy_n(latest_[0], task_.rows * summary_size_, shared_summaries(segment)[0]);
    } else {
      merge(latest_, segment);
    }
  }

  NPU_NOINLINE void finish_task() {
    if (task_.shared_summaries) {
      if (task_.unfinished_sharers->fetch_sub(1, std::memory_order_acq_rel) > 1) return;
      const Range all = units_of(task_.positions, kSegmentKeys);
      for (int64_t segment = all.begin; segment < all.end; ++segment)
        merge(shared_summaries(segment), segment);
    }
    if (args_.sinks) add_sinks();
    const int64_t head_size = args_.cache.head_size;
    for (int64_t row = 0; row < task_.rows; ++row) {
      const float* const sums = merged_[row];
      const Vec scale = splat(1 / sums[peak_at_ + 1]);
      for (int64_t i = 0; i < head_size; i += kLanes) {
        store_up_to(outputs_[row] + i, head_size - i, load(sums + i) * scale);
      }
    }
  }

 private:
  // Calls `body(row, token, query head)` for each row of a task.
  template <class Body>
  NPU_INLINE void for_each_head(const AttentionTask& task, const Body& body) const {
    const int64_t group = args_.query_heads / args_.cache.kv_heads;
    int64_t token = rows_of(args_.batch.query_ends, task.sequence).begin + task.first_row / group;
    int64_t head_in_group = task.first_row % group;
    for (int64_t row = 0; row < task.rows; ++row) {
      body(row, token, task.kv_head * group + head_in_group);
      if (++head_in_group == group) {
        head_in_group = 0;
        ++token;
      }
    }
  }

  // A sink has no value, so it only adds to the sum of the weights. `exp` saturates and never overflows.
  NPU_NOINLINE void add_sinks() {
    for_each_head(task_, [&](int64_t row, int64_t, int64_t head) {
      float* const sums = merged_[row];
      sums[peak_at_ + 1] += exp(splat(args_.sinks[head] - sums[peak_at_])).part[0][0];
    });
  }

  WordRows shared_summaries(int64_t segment) const {
    const int64_t earlier_segments = segment - task_.positions.begin / kSegmentKeys;
    return WordRows{task_.shared_summaries, summary_size_}.from(earlier_segments * task_.rows);
  }

  NPU_NOINLINE void merge(WordRows summaries, int64_t segment) {
    const int64_t peak_at = peak_at_;
    const int64_t total_at = peak_at + 1;
    for (int64_t row = 0; row < task_.rows; ++row) {
      const Range segments = units_of(positions_[row], kSegmentKeys);
      if (segment < segments.begin || segment >= segments.end) continue;
      float* const sums = merged_[row];
      const float* const added = summaries[row];
      if (segment == segments.begin) {
        for (int64_t i = 0; i < peak_at; i += kLanes) store(sums + i, load(added + i));
        sums[peak_at] = added[peak_at];
        sums[total_at] = added[total_at];
        continue;
      }
      // The side with the lower peak is scaled down to the other's.
      const float rise = added[peak_at] - sums[peak_at];
      const Vec lower = exp(splat(-std::abs(rise)));
      const isa::Floats rises = isa::splat(rise);
      const Vec kept = map([&](auto factor) { return rises > 0 ? factor : isa::splat(1); }, lower);
      const Vec taken = map([&](auto factor) { return rises > 0 ? isa::splat(1) : factor; }, lower);
      for (int64_t i = 0; i < peak_at; i += kLanes) {
        store(sums + i, multiply_add(load(added + i), taken, load(sums + i) * kept));
      }
      sums[total_at] = multiply_add(splat(added[total_at]), taken, splat(sums[total_at]) * kept).part[0][0];
      sums[peak_at] = std::max(sums[peak_at], added[peak_at]);
    }
  }

  const PagedAttention& args_;
  const AttentionTask& task_;
  const int64_t summary_size_, peak_at_;
  WordRows scores_, queries_, latest_, merged_;
  Range positions_[kMostRowsPerTask];
  float* outputs_[kMostRowsPerTask];
};

}  // namespace npu
