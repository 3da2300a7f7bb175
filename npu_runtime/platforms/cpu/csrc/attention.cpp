// Causal attention over the paged KV cache, for any mix of prefill and decode.
//
// A row is one query head of one token. The rows that share a KV head form tiles, so grouped heads read
// their keys once. Segments of the context start at fixed positions, are attended to each on its own, and
// are merged in order. So a row has the same result in any chunk or batch, and threads can share a long
// context. With a sliding window, the segments and the keys that lie behind it are skipped.
#include <cmath>

#include "head_cache.h"
#include "tile.h"

namespace npu {
namespace {

constexpr int64_t kSegment = 256;
constexpr int kTileRows = 6;
constexpr int64_t kRowsPerTask = 8 * kTileRows;
constexpr int64_t kMostSharedFloats = 1 << 24;

// Up to kRowsPerTask rows of one sequence and one KV head.
struct Task {
  int64_t sequence, kv_head, first_row, rows;
  Range segments;
  // If several tasks share these rows, each leaves its summaries here, as [segment, row], for a later merge.
  float* shared = nullptr;
};

// A row's summary of some keys: its weighted values, then its largest score and the sum of its weights.
int64_t summary_size(const KvCache& cache) { return round_up(cache.head_size, kLanes) + kLanes; }

// The position of the first key in the window of a query whose context has `visible` keys.
int64_t window_start(const PagedAttention& args, int64_t visible) {
  return args.window ? std::max<int64_t>(visible - args.window, 0) : 0;
}

template <class T>
class TaskAttention {
 public:
  TaskAttention(const PagedAttention& args, const Task& task)
      : args_(args),
        task_(task),
        cache_(args.cache, task.kv_head),
        head_size_(args.cache.head_size),
        rope_size_(args.cache.rope_size),
        padded_size_(ceil_div(head_size_ + rope_size_, kLanes) * kLanes),
        value_panel_stride_(rope_size_ ? kLanes * kLanes : cache_.value_panel_stride()),
        group_(args.query_heads / args.cache.kv_heads),
        summary_size_(summary_size(args.cache)),
        peak_at_(summary_size_ - kLanes),
        scores_(scratch<float>(kTileRows * kSegment + kRowsPerTask * (padded_size_ + 2 * summary_size_))),
        queries_(scores_ + kTileRows * kSegment),
        latest_(queries_ + kRowsPerTask * padded_size_),
        merged_(latest_ + kRowsPerTask * summary_size_) {
    for (int64_t row = 0; row < task.rows; ++row) {
      const int64_t later_tokens = args.query_ends[task.sequence] - 1 - token_of(row);
      visible_[row] = args.context_lens[task.sequence] - later_tokens;
      first_key_[row] = window_start(args, visible_[row]);
    }
  }

  void run() {
    scale_queries();
    const int64_t tiles = ceil_div(task_.rows, kTileRows);
    for (int64_t segment = task_.segments.begin; segment < task_.segments.end; ++segment) {
      locate_segment(segment * kSegment);
      for (int64_t tile = 0; tile < tiles; ++tile) {
        const Range part = part_of(task_.rows, tiles, tile);
        float* const summaries = summaries_of(segment) + part.begin * summary_size_;
        with_tile_rows<kTileRows>(
            part.size(), [&](auto rows) { attend<rows>(summaries, part.begin, segment * kSegment); });
      }
      if (!task_.shared) merge(segment);
    }
    if (!task_.shared) finish_rows();
  }

  void merge_shared() {
    for (int64_t segment = task_.segments.begin; segment < task_.segments.end; ++segment) merge(segment);
    finish_rows();
  }

 private:
  float* summaries_of(int64_t segment) const {
    if (!task_.shared) return latest_;
    return task_.shared + (segment - first_key_[0] / kSegment) * task_.rows * summary_size_;
  }

  int64_t token_of(int64_t row) const {
    return rows_of(args_.query_ends, task_.sequence).begin + (task_.first_row + row) / group_;
  }
  int64_t head_of(int64_t row) const { return task_.kv_head * group_ + (task_.first_row + row) % group_; }

  void scale_queries() {
    const auto scale = static_cast<float>(args_.scale);
    for (int64_t row = 0; row < task_.rows; ++row) {
      const int64_t token = token_of(row);
      const float* query = args_.query + token * args_.query_stride + head_of(row) * head_size_;
      float* scaled = queries_ + row * padded_size_;
      for (int64_t i = 0; i < head_size_; ++i) scaled[i] = query[i] * scale;
      const int64_t rope = token * args_.query_rope_stride + head_of(row) * rope_size_;
      for (int64_t i = 0; i < rope_size_; ++i) scaled[head_size_ + i] = args_.query_rope[rope + i] * scale;
    }
  }

  void merge(int64_t segment) {
    for (int64_t row = 0; row < task_.rows; ++row) {
      const int64_t first_segment = first_key_[row] / kSegment;
      if (segment < first_segment || visible_[row] <= segment * kSegment) continue;
      float* const sums = merged_ + row * summary_size_;
      const float* const added = summaries_of(segment) + row * summary_size_;
      if (segment == first_segment) {
        std::copy_n(added, summary_size_, sums);
        continue;
      }
      const float peak = std::max(sums[peak_at_], added[peak_at_]);
      const Vec kept = exp(splat(sums[peak_at_] - peak)), taken = exp(splat(added[peak_at_] - peak));
      for (int64_t i = 0; i < summary_size_; i += kLanes) {
        store(sums + i, multiply_add(load(added + i), taken, load(sums + i) * kept));
      }
      sums[peak_at_] = peak;
    }
  }

  void finish_rows() {
    for (int64_t row = 0; row < task_.rows; ++row) {
      float* out = args_.out + (token_of(row) * args_.query_heads + head_of(row)) * head_size_;
      const float* sums = merged_ + row * summary_size_;
      const float scale = 1 / sums[peak_at_ + 1];
      for (int64_t i = 0; i < head_size_; ++i) out[i] = sums[i] * scale;
    }
  }

  // Follows the block table once per 16 tokens. Entries outside the task's keys repeat the nearest one.
  void locate_segment(int64_t start) {
    const int32_t* blocks = args_.block_table + task_.sequence * args_.table_width;
    const int64_t block_size = args_.cache.block_size;
    const int64_t first = first_key_[0] / kLanes * kLanes;
    const int64_t last = (visible_[task_.rows - 1] - 1) / kLanes * kLanes;
    for (int64_t i = 0; i < kLocatedRuns; ++i) {
      const int64_t position = std::clamp(start + i * kLanes, first, last);
      const int64_t slot = blocks[position / block_size] * block_size + position % block_size;
      key_runs_[i] = cache_.key_panel(slot);
      if (!rope_size_) value_runs_[i] = cache_.value_row(slot);
    }
    if (rope_size_) transpose_latents(std::min(last - start + kLanes, kSegment) / kLanes);
  }

  // A latent cache stores its values once, as keys. Each task lays a segment of them out as values.
  void transpose_latents(int64_t runs) {
    struct Panel {
      T rows[kLanes * kLanes];
    };
    const int64_t panels = cache_.value_panels();
    Panel* const values = scratch<Panel>(runs * panels);
    for (int64_t run = 0; run < kLocatedRuns; ++run) value_runs_[run] = values[run % runs * panels].rows;
    for (int64_t run = 0; run < runs; ++run) {
      for (int64_t i = 0; i < head_size_; ++i) {
        T* const column = values[run * panels + i / kLanes].rows + i % kLanes;
        NPU_UNROLL
        for (int token = 0; token < kLanes; ++token)
          column[token * kLanes] = key_runs_[run][i * kLanes + token];
      }
    }
  }

  template <int Rows>
  void attend(float* summaries, int64_t first_row, int64_t start) {
    // The keys that any row of the tile sees, counted from the segment's start.
    const Range keys{std::max<int64_t>(first_key_[first_row] - start, 0),
                     std::min(visible_[first_row + Rows - 1] - start, kSegment)};
    if (keys.size() <= 0) return;
    score<Rows>(first_row, keys);
    for (int row = 0; row < Rows; ++row) {
      const Range seen{first_key_[first_row + row] - start, visible_[first_row + row] - start};
      soften(summaries + row * summary_size_, scores_ + row * kSegment, seen, keys);
    }
    constexpr int kPanels = tile_panels(Rows);
    int64_t panel = 0;
    for (; panel + kPanels <= cache_.value_panels(); panel += kPanels) {
      add_values<Rows, kPanels>(summaries, panel, keys);
    }
    for (; panel < cache_.value_panels(); ++panel) add_values<Rows, 1>(summaries, panel, keys);
  }

  static Prefetch fetch_instead(const T* current, const T* wanted) {
    const auto offset = reinterpret_cast<intptr_t>(wanted) - reinterpret_cast<intptr_t>(current);
    return {offset, 2 * kLanes * sizeof(T)};
  }

  template <int Rows>
  __attribute__((noinline)) void score(int64_t first_row, Range keys) {
    constexpr int kPanels = tile_panels(Rows);
    for (int64_t run = keys.begin / (kLanes * kPanels) * kPanels; run * kLanes < keys.end; run += kPanels) {
      const T* panels[kPanels];
      Vec sums[Rows][kPanels];
      NPU_UNROLL
      for (int i = 0; i < kPanels; ++i) {
        panels[i] = key_runs_[run + i];
        NPU_UNROLL
        for (int row = 0; row < Rows; ++row) sums[row][i] = splat(0);
      }
      accumulate(sums, queries_ + first_row * padded_size_, padded_size_, panels, head_size_ + rope_size_,
                 fetch_instead(panels[0], key_runs_[run + kPanels]));
      NPU_UNROLL
      for (int i = 0; i < kPanels; ++i) {
        NPU_UNROLL
        for (int row = 0; row < Rows; ++row) {
          store(scores_ + row * kSegment + (run + i) * kLanes, sums[row][i]);
        }
      }
    }
  }

  // Turns the scores that a row has `seen` into weights, and those of the tile's other `keys` into zeros.
  __attribute__((noinline)) void soften(float* summary, float* scores, Range seen, Range keys) {
    const int64_t first = keys.begin / kLanes * kLanes;
    const int64_t padded = round_up(keys.end, kLanes);
    std::fill(scores + first, scores + std::clamp(seen.begin, first, padded), -kInfinity);
    std::fill(scores + std::clamp(seen.end, first, padded), scores + padded, -kInfinity);
    Vec peaks = splat(std::numeric_limits<float>::lowest());
    for (int64_t i = first; i < padded; i += kLanes) peaks = max(peaks, load(scores + i));
    const float peak = lane_max(peaks);
    Vec totals = splat(0);
    for (int64_t i = first; i < padded; i += kLanes) {
      const Vec weights = exp(load(scores + i) - splat(peak));
      store(scores + i, weights);
      totals = totals + weights;
    }
    store(summary + peak_at_, splat(lane_sum(totals)));
    summary[peak_at_] = peak;
  }

  template <int Rows, int Panels>
  __attribute__((noinline)) void add_values(float* summaries, int64_t first_panel, Range keys) {
    Vec sums[Rows][Panels];
    NPU_UNROLL
    for (int row = 0; row < Rows; ++row) {
      NPU_UNROLL
      for (int i = 0; i < Panels; ++i) sums[row][i] = splat(0);
    }
    // A weight of zero would not cancel a NaN behind the window, so the first run starts at its first key.
    int64_t skipped = keys.begin % kLanes;
    for (int64_t run = keys.begin / kLanes; run * kLanes < keys.end; ++run, skipped = 0) {
      const T* panels[Panels];
      NPU_UNROLL
      for (int i = 0; i < Panels; ++i) {
        panels[i] = value_runs_[run] + (first_panel + i) * value_panel_stride_ + skipped * kLanes;
      }
      accumulate(sums, scores_ + run * kLanes + skipped, kSegment, panels,
                 std::min<int64_t>(keys.end - run * kLanes, kLanes) - skipped,
                 fetch_instead(value_runs_[run], value_runs_[run + kValueRunsAhead]));
    }
    NPU_UNROLL
    for (int row = 0; row < Rows; ++row) {
      NPU_UNROLL
      for (int i = 0; i < Panels; ++i)
        store(summaries + row * summary_size_ + (first_panel + i) * kLanes, sums[row][i]);
    }
  }

  static constexpr int64_t kValueRunsAhead = 3;
  // A segment's runs of 16 tokens, and those that are prefetched past its end.
  static constexpr int64_t kLocatedRuns = kSegment / kLanes + tile_panels(1);

  const PagedAttention& args_;
  const Task task_;
  const HeadCache<T> cache_;
  const int64_t head_size_, rope_size_, padded_size_, value_panel_stride_, group_, summary_size_, peak_at_;
  float *const scores_, *const queries_, *const latest_, *const merged_;
  // A row sees the keys from position `first_key_` up to, but not including, `visible_`.
  int64_t first_key_[kRowsPerTask], visible_[kRowsPerTask];
  const T *key_runs_[kLocatedRuns], *value_runs_[kLocatedRuns];
};

Error check(const PagedAttention& args) {
  if (!covers_rows(args.query_ends, args.sequences, args.rows)) {
    return "paged_attention: the query lengths do not match the tokens";
  }
  if (args.window < 0) return "paged_attention: the window is negative";
  for (int64_t sequence = 0; sequence < args.sequences; ++sequence) {
    const int64_t queries = rows_of(args.query_ends, sequence).size();
    const int64_t context = args.context_lens[sequence];
    if (context < queries || context > args.table_width * args.cache.block_size) {
      return "paged_attention: a context length does not fit its queries or its block table";
    }
    if (!all_within(args.block_table + sequence * args.table_width, ceil_div(context, args.cache.block_size),
                    0, args.cache.blocks)) {
      return "paged_attention: a block is outside the cache";
    }
  }
  return nullptr;
}

std::vector<Task> list_tasks(const PagedAttention& args) {
  const int64_t group = args.query_heads / args.cache.kv_heads;
  std::vector<Task> tasks;
  for (int64_t sequence = 0; sequence < args.sequences; ++sequence) {
    const int64_t tokens = rows_of(args.query_ends, sequence).size();
    for (int64_t kv_head = 0; kv_head < args.cache.kv_heads; ++kv_head) {
      for (int64_t row = 0; row < tokens * group; row += kRowsPerTask) {
        const int64_t rows = std::min(tokens * group - row, kRowsPerTask);
        const int64_t cached = args.context_lens[sequence] - tokens;
        const int64_t first_key = window_start(args, cached + row / group + 1);
        const int64_t visible = cached + ceil_div(row + rows, group);
        tasks.push_back({sequence, kv_head, row, rows, {first_key / kSegment, ceil_div(visible, kSegment)}});
      }
    }
  }
  return tasks;
}

// Cuts the tasks that would keep other threads waiting into pieces, and returns them as they were.
std::vector<Task> cut_long_tasks(std::vector<Task>& tasks, const KvCache& cache, int threads) {
  struct SharedFloat {
    float value;
  };
  const auto floats = [&](const Task& task) {
    return task.rows * task.segments.size() * summary_size(cache);
  };
  int64_t total = 0, wanted = 0, used = 0;
  const auto parts_of = [&](const Task& task) {
    return threads == 1
               ? 1
               : std::min(ceil_div(floats(task) * threads * kTasksPerThread, total), task.segments.size());
  };
  for (const Task& task : tasks) total += floats(task);
  for (const Task& task : tasks) wanted += parts_of(task) > 1 ? floats(task) : 0;
  float* const shared = &scratch<SharedFloat>(std::min(wanted, kMostSharedFloats))->value;
  std::vector<Task> pieces, cut;
  for (Task task : tasks) {
    const Range segments = task.segments;
    const int64_t parts = used + floats(task) > kMostSharedFloats ? 1 : parts_of(task);
    if (parts > 1) {
      task.shared = shared + used;
      used += floats(task);
      cut.push_back(task);
    }
    for (int64_t part = 0; part < parts; ++part) {
      const Range share = part_of(segments.size(), parts, part);
      task.segments = {segments.begin + share.begin, segments.begin + share.end};
      pieces.push_back(task);
    }
  }
  tasks = std::move(pieces);
  return cut;
}

template <class T>
void attend(const PagedAttention& args, ThreadPool& pool) {
  std::vector<Task> tasks = list_tasks(args);
  const std::vector<Task> cut = cut_long_tasks(tasks, args.cache, pool.threads());
  pool.parallel_for(tasks.size(), [&](int64_t index) { TaskAttention<T>(args, tasks[index]).run(); });
  pool.parallel_for(cut.size(), [&](int64_t index) { TaskAttention<T>(args, cut[index]).merge_shared(); });
}

}  // namespace

int64_t attention_scratch_bytes() { return kMostSharedFloats * sizeof(float); }

Error run(const PagedAttention& args, ThreadPool& pool) {
  if (Error error = check(args)) return error;
  args.cache.element == Element::kHalf ? attend<Half>(args, pool) : attend<float>(args, pool);
  return nullptr;
}

}  // namespace npu
