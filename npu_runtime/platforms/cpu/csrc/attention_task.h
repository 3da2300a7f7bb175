// The attention of some rows that share a KV head, one segment of their context after another.
#pragma once

#include <utility>

#include "attention_rows.h"
#include "attention_softmax.h"
#include "run_queue.h"

namespace npu {

// `Products` is VectorProducts or AmxProducts.
template <class Products>
class TaskAttention {
 public:
  // `next_task` is the one that this thread is likely to take next, or null.
  TaskAttention(const PagedAttention& args, const AttentionTask& task, const AttentionTask* next_task)
      : args_(args),
        task_(task),
        next_task_(next_task),
        cache_(args.cache, task.kv_head),
        products_(cache_, task.rows, queue_),
        rows_(args, task, kTileRows) {}

  void run() {
    for (int64_t index = task_.segments.begin; index < task_.segments.end; ++index) {
      locate(index);
      // After `locate`, so that the first keys arrive meanwhile.
      if (index == task_.segments.begin) prepare_queries();
      summarise(index * kSegmentKeys);
      rows_.finish_segment(index);
    }
    rows_.finish_task();
  }

 private:
  using T = typename Products::Stored;
  static constexpr int kTileRows = Products::kTileRows;
  static_assert(Products::kRowsPerTask <= kMostRowsPerTask);

  // Finds a segment's runs, and queues them to be fetched, with those of the segment that is likely to
  // follow.
  void locate(int64_t index) {
    const bool is_last = index + 1 == task_.segments.end;
    const AttentionTask* const next_task = is_last ? next_task_ : &task_;
    const int64_t next_index = is_last && next_task ? next_task->segments.begin : index + 1;
    if constexpr (!kIsInt8<T>) {
      if (cache_.is_latent()) {
        const LatentSegment latents = latents_of(task_, index);
        latents.lay_out<T>(segment_, args_.cache.head_size);
        return queue_.restart(next_task ? latents_of(*next_task, next_index) : latents, cache_);
      }
    }
    segment_.locate(cache_, args_.batch.blocks_of(task_.sequence), task_.positions, index);
    queue_.restart(segment_, cache_, index == task_.segments.begin);
    if (next_task) {
      Segment next;
      next.locate(HeadCache(args_.cache, next_task->kv_head), args_.batch.blocks_of(next_task->sequence),
                  next_task->positions, next_index);
      queue_.add(next, cache_);
    }
  }

  LatentSegment latents_of(const AttentionTask& task, int64_t index) const {
    return {cache_, args_.batch.blocks_of(task.sequence), task.chosen, task.positions, index};
  }

  // Converts the queries in place to the form that products take.
  void prepare_queries() {
    rows_.prepare();
    if (next_task_) rows_.prefetch_queries(*next_task_);
    const WordRows queries = rows_.queries();
    const int64_t key_size = cache_.key_size();
    if constexpr (std::is_same_v<T, BFloat16>) {
      for (int64_t row = 0; row < task_.rows; ++row) round_to_floats<T>(queries[row], key_size);
    } else if constexpr (kIsInt8<T>) {
      for (int64_t row = 0; row < task_.rows; ++row) spread_outliers(queries[row], key_size);
      // A score must fit in int32.
      const int64_t limit = std::min<int64_t>(INT32_MAX / INT8_MAX / key_size, INT16_MAX);
      for (int64_t row = 0; row < task_.rows; ++row) {
        const float scale = round_to_integers<int16_t>(queries[row], queries[row], key_size, limit);
        query_scales_[row] = scale / hadamard_size(key_size);
      }
    }
  }

  // Makes each row's summary of the segment that starts at this position.
  void summarise(int64_t start) {
    products_.prepare_keys(segment_);
    bool has_prepared_values = false;
    for (int64_t tile = 0; tile < ceil_div(task_.rows, kTileRows); ++tile) {
      const Range rows = Products::tile_of(task_.rows, tile);
      // The tokens that any row of the tile sees, counted from the segment's start.
      const Range tokens{std::max<int64_t>(rows_.positions(rows.begin).begin - start, 0),
                         std::min(rows_.positions(rows.end - 1).end - start, kSegmentKeys)};
      if (tokens.size() <= 0) continue;
      products_.score(rows_.scores(), rows_.queries().from(rows.begin), rows.size(), segment_, tokens);
      softmax(rows, tokens, start);
      // Only now, since the first scores have fetched the values.
      if (!std::exchange(has_prepared_values, true)) products_.prepare_values(segment_);
      const WordRows sums = rows_.latest().from(rows.begin);
      products_.add_values(sums, rows_.scores(), rows.size(), segment_, tokens);
      if constexpr (kIsInt8<T>) {
        for (int64_t i = 0; i < rows.size(); ++i) scale_sums(sums[i], weight_scales_[i]);
      }
    }
  }

  // Each stage takes all the rows in turn, so that their chains of dependent instructions overlap.
  NPU_NOINLINE void softmax(Range rows, Range tokens, int64_t start) {
    const SegmentSoftmax<T> stages(cache_, segment_, tokens);
    const WordRows scores = rows_.scores();
    float peaks[kTileRows];
    for (int64_t i = 0; i < rows.size(); ++i) {
      const Range seen = rows_.positions(rows.begin + i);
      const float query_scale = kIsInt8<T> ? query_scales_[rows.begin + i] : 1;
      peaks[i] = stages.find_peak(scores[i], {seen.begin - start, seen.end - start}, query_scale);
    }
    for (int64_t i = 0; i < rows.size(); ++i) {
      rows_.set_softmax(rows.begin + i, peaks[i], stages.weigh(scores[i], peaks[i]));
    }
    if constexpr (kIsInt8<T>) {
      for (int64_t i = 0; i < rows.size(); ++i) weight_scales_[i] = stages.round_weights(scores[i]);
    }
  }

  void scale_sums(float* sums, float scale) const {
    const int64_t count = cache_.value_panels() * kLanes;
    for (int64_t i = 0; i < count; i += kLanes) store(sums + i, load_integer_sums(sums + i) * splat(scale));
  }

  const PagedAttention& args_;
  const AttentionTask& task_;
  const AttentionTask* const next_task_;
  const HeadCache cache_;
  RunQueue queue_;
  Products products_;
  TaskRows rows_;
  Segment segment_;
  // With an int8 cache: the scales of the task's int16 queries, and of the current tile's int16 weights.
  float query_scales_[Products::kRowsPerTask];
  float weight_scales_[kTileRows];
};

}  // namespace npu
