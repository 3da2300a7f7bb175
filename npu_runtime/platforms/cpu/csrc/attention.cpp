// Causal attention over the paged KV cache, for any mix of prefill and decode. This file makes the tasks.
//
// A row is one query head of one token. The rows that share a KV head form tiles, so grouped heads read
// their keys once. Segments of the context start at fixed positions, are attended to each on its own, and
// are merged in order. So a row has the same result in any chunk or batch, and threads can share a long
// context. With a sliding window, the segments and the keys that lie behind it are skipped.
//
// In sparse attention, a token's list of chosen positions takes the place of its context.
#include "attention_task.h"
#include "paged_kernels.h"

namespace npu {
namespace {

const int32_t* chosen_by(const PagedAttention& args, int64_t token) {
  return args.chosen + token * args.chosen_width;
}

int64_t count_chosen(const PagedAttention& args, int64_t token) {
  const int32_t* const chosen = chosen_by(args, token);
  return std::find(chosen, chosen + args.chosen_width, kNoPosition) - chosen;
}

Error check_chosen(const PagedAttention& args) {
  if (!args.cache.rope_size || args.window) return "sparse_attention: it needs a latent cache and no window";
  for (int64_t sequence = 0; sequence < args.batch.sequences; ++sequence) {
    const Range tokens = rows_of(args.batch.query_ends, sequence);
    for (int64_t token = tokens.begin; token < tokens.end; ++token) {
      const int32_t* const chosen = chosen_by(args, token);
      const int64_t count = count_chosen(args, token);
      if (count == 0) return "sparse_attention: a query has no position";
      if (!all_within(chosen, count, 0, args.batch.position_of(sequence, token) + 1)) {
        return "sparse_attention: a position is outside its query's context";
      }
      if (!all_within(chosen + count, args.chosen_width - count, kNoPosition, kNoPosition + 1)) {
        return "sparse_attention: a position follows the padding of its list";
      }
    }
  }
  return nullptr;
}

Error check(const PagedAttention& args) {
  if (args.window < 0) return "attention: the window is negative";
  if (Error error = check_contexts(args.batch, args.cache)) return error;
  return args.chosen ? check_chosen(args) : nullptr;
}

// Whether a token's list is its whole context in order. Dense attention then gives the same bits, and lets
// several tokens share a task.
bool is_dense(const PagedAttention& args, int64_t sequence, int64_t token) {
  if (!args.chosen) return true;
  const int64_t context = args.batch.position_of(sequence, token) + 1;
  if (count_chosen(args, token) != context) return false;
  const int32_t* const chosen = chosen_by(args, token);
  bool in_order = true;
  for (int32_t i = 0; i < context; ++i) in_order &= chosen[i] == i;
  return in_order;
}

void list_tasks(std::vector<AttentionTask>& tasks, const PagedAttention& args, int64_t rows_per_task) {
  const int64_t group = args.query_heads / args.cache.kv_heads;
  tasks.clear();
  for (int64_t sequence = 0; sequence < args.batch.sequences; ++sequence) {
    const Range tokens = rows_of(args.batch.query_ends, sequence);
    const int64_t cached = args.batch.position_of(sequence, tokens.begin);
    int64_t dense = 0;
    while (dense < tokens.size() && is_dense(args, sequence, tokens.begin + dense)) ++dense;
    for (int64_t kv_head = 0; kv_head < args.cache.kv_heads; ++kv_head) {
      for (int64_t row = 0; row < dense * group; row += rows_per_task) {
        const int64_t rows = std::min(dense * group - row, rows_per_task);
        const Range positions{positions_seen(args, cached + row / group).begin,
                              cached + ceil_div(row + rows, group)};
        tasks.push_back({sequence, kv_head, row, rows, positions, units_of(positions, kSegmentKeys)});
      }
    }
    for (int64_t token = tokens.begin + dense; token < tokens.end; ++token) {
      const Range places{0, count_chosen(args, token)};
      for (int64_t head = 0; head < group; head += rows_per_task) {
        tasks.push_back({sequence, 0, (token - tokens.begin) * group + head,
                         std::min(group - head, rows_per_task), places, units_of(places, kSegmentKeys),
                         chosen_by(args, token)});
      }
    }
  }
}

// Cuts the tasks that would keep other threads waiting into pieces, and copies the others as they are.
void cut_long_tasks(std::vector<AttentionTask>& pieces, const std::vector<AttentionTask>& tasks,
                    const KvCache& cache, int threads) {
  // The size of a task's summaries, which also measures its work.
  const auto floats = [&](const AttentionTask& task) {
    return task.rows * task.segments.size() * summary_size(cache);
  };
  int64_t total = 0;
  for (const AttentionTask& task : tasks) total += floats(task);
  const auto parts_of = [&](const AttentionTask& task) {
    return task.segments.size() == 1 ? 1 : parts_to_share(task.segments.size(), floats(task), total, threads);
  };
  int64_t wanted = 0;
  for (const AttentionTask& task : tasks) wanted += parts_of(task) > 1 ? floats(task) : 0;
  float* const summaries = shared_floats(std::min(wanted, kMostSharedFloats));
  std::atomic<int64_t>* counter = scratch<std::atomic<int64_t>>(tasks.size());
  int64_t used = 0;
  pieces.clear();
  for (AttentionTask task : tasks) {
    const Range segments = task.segments;
    const int64_t parts = used + floats(task) > kMostSharedFloats ? 1 : parts_of(task);
    if (parts > 1) {
      task.shared_summaries = summaries + used;
      task.unfinished_sharers = counter++;
      task.unfinished_sharers->store(parts, std::memory_order_relaxed);
      used += floats(task);
    }
    for (int64_t part = 0; part < parts; ++part) {
      const Range share = part_of(segments.size(), parts, part);
      task.segments = {segments.begin + share.begin, segments.begin + share.end};
      pieces.push_back(task);
    }
  }
}

// The list is valid until this thread's next call, which reuses its memory.
const std::vector<AttentionTask>& plan_tasks(const PagedAttention& args, int64_t rows_per_task, int threads) {
  thread_local std::vector<AttentionTask> tasks, pieces;
  list_tasks(tasks, args, rows_per_task);
  cut_long_tasks(pieces, tasks, args.cache, threads);
  return pieces;
}

}  // namespace

int64_t attention_scratch_bytes(int64_t threads) {
  // The panels of a segment and a task's rows, for float32 latents of 576 features, and the indexer's
  // queries.
  constexpr int64_t kBytesPerThread = 2 << 20;
  return kMostSharedFloats * sizeof(float) + threads * kBytesPerThread;
}

Error run(const PagedAttention& args, ThreadPool& pool) {
  if (Error error = check(args)) return error;
  return with_cache_element(args.cache, [&](auto element) {
    using Products = ProductsFor<decltype(element)>;
    const std::vector<AttentionTask>& tasks = plan_tasks(args, Products::kRowsPerTask, pool.threads());
    const int64_t count = tasks.size();
    pool.parallel_for(count, [&](int64_t index) {
      TaskAttention<Products>(args, tasks[index], index + 1 < count ? &tasks[index + 1] : nullptr).run();
    });
  });
}

}  // namespace npu
