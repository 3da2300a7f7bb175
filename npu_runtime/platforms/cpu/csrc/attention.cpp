// The paged KV cache: writes, and causal attention for any mix of prefill and decode.
//
// A row is one query head of one token. The rows that share a KV head form tiles, so grouped heads read
// their keys once. Softmax runs online over segments that start at fixed positions, which bounds the
// scratch memory and gives a row the same result in any chunk or batch.
#include <cmath>

#include "kernels.h"
#include "tile.h"

namespace npu {
namespace {

constexpr int64_t kSegment = 256;
constexpr int64_t kRowsPerTask = 8 * kMaxTileRows;
constexpr float kLargestHalf = 65504;

// One KV head's part of the cache.
template <class T>
class HeadCache {
 public:
  HeadCache(const KvCache& cache, int64_t head)
      : block_size_(cache.block_size),
        key_size_(cache.head_size + cache.rope_size),
        value_panels_(ceil_div(cache.head_size, kLanes)),
        keys_(static_cast<T*>(cache.keys) + head * cache.blocks * block_size_ * key_size_),
        values_(static_cast<T*>(cache.values) + head * cache.blocks * block_size_ * value_panels_ * kLanes) {}

  // The panel whose lane `slot % 16` is this slot's key.
  T* key_panel(int64_t slot) const { return keys_ + slot / kLanes * kLanes * key_size_; }

  // This slot's row in the first value panel. Later panels follow at `value_panel_stride`.
  T* value_row(int64_t slot) const {
    const int64_t offset = slot % block_size_;
    return values_ + ((slot - offset) * value_panels_ + offset) * kLanes;
  }

  int64_t value_panels() const { return value_panels_; }
  int64_t value_panel_stride() const { return block_size_ * kLanes; }

 private:
  int64_t block_size_, key_size_, value_panels_;
  T *keys_, *values_;
};

void narrow(float value, float& to) { to = value; }
void narrow(float value, Half& to) { to = isa::to_half(std::clamp(value, -kLargestHalf, kLargestHalf)); }

template <class T>
void write(const WriteKv& args, ThreadPool& pool) {
  const int64_t head_size = args.cache.head_size;
  // Neighbouring tokens share cache lines and padding rows share slots, so threads split the heads.
  for_each_row(pool, args.cache.kv_heads, args.rows * 2 * head_size, [&](int64_t head) {
    const HeadCache<T> cache(args.cache, head);
    for (int64_t row = 0; row < args.rows; ++row) {
      const int64_t slot = args.slots[row];
      const float* key = args.key + row * args.key_stride + head * head_size;
      const float* value = args.value + row * args.value_stride + head * head_size;
      T* const key_lane = cache.key_panel(slot) + slot % kLanes;
      for (int64_t i = 0; i < head_size; ++i) narrow(key[i], key_lane[i * kLanes]);
      for (int64_t i = 0; i < args.cache.rope_size; ++i) narrow(value[i], key_lane[(head_size + i) * kLanes]);
      if (args.cache.rope_size) continue;
      T* const value_row = cache.value_row(slot);
      for (int64_t i = 0; i < head_size; ++i) {
        narrow(value[i], value_row[i / kLanes * cache.value_panel_stride() + i % kLanes]);
      }
    }
  });
}

// Up to kRowsPerTask rows of one sequence and one KV head.
struct Task {
  int64_t sequence, kv_head, first_row, rows;
};

int64_t query_begin(const PagedAttention& args, int64_t sequence) {
  return sequence == 0 ? 0 : args.query_ends[sequence - 1];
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
        scores_(scratch<float>(kMaxTileRows * kSegment + 2 * kRowsPerTask * padded_size_)),
        queries_(scores_ + kMaxTileRows * kSegment),
        outputs_(queries_ + kRowsPerTask * padded_size_) {}

  void run() {
    start_rows();
    const int64_t tiles = ceil_div(task_.rows, kMaxTileRows);
    for (int64_t start = 0; start < visible_[task_.rows - 1]; start += kSegment) {
      locate_segment(start);
      for (int64_t tile = 0; tile < tiles; ++tile) {
        const int64_t row = even_split(task_.rows, tiles, tile);
        with_tile_rows(even_split(task_.rows, tiles, tile + 1) - row,
                       [&](auto rows) { attend<rows>(row, start); });
      }
    }
    finish_rows();
  }

 private:
  int64_t token_of(int64_t row) const {
    return query_begin(args_, task_.sequence) + (task_.first_row + row) / group_;
  }
  int64_t head_of(int64_t row) const { return task_.kv_head * group_ + (task_.first_row + row) % group_; }

  void start_rows() {
    const auto scale = static_cast<float>(args_.scale);
    for (int64_t row = 0; row < task_.rows; ++row) {
      const int64_t token = token_of(row);
      const float* query = args_.query + token * args_.query_stride + head_of(row) * head_size_;
      float* scaled = queries_ + row * padded_size_;
      for (int64_t i = 0; i < head_size_; ++i) scaled[i] = query[i] * scale;
      const int64_t rope = token * args_.query_rope_stride + head_of(row) * rope_size_;
      for (int64_t i = 0; i < rope_size_; ++i) scaled[head_size_ + i] = args_.query_rope[rope + i] * scale;
      const int64_t later_tokens = args_.query_ends[task_.sequence] - 1 - token;
      visible_[row] = args_.context_lens[task_.sequence] - later_tokens;
      peaks_[row] = -kInfinity;
      totals_[row] = 0;
    }
    std::fill_n(outputs_, task_.rows * padded_size_, 0.0f);
  }

  void finish_rows() {
    for (int64_t row = 0; row < task_.rows; ++row) {
      float* out = args_.out + (token_of(row) * args_.query_heads + head_of(row)) * head_size_;
      const float* sums = outputs_ + row * padded_size_;
      const float scale = 1 / totals_[row];
      for (int64_t i = 0; i < head_size_; ++i) out[i] = sums[i] * scale;
    }
  }

  // Follows the block table once per 16 tokens. Entries past the context repeat the last one.
  void locate_segment(int64_t start) {
    const int32_t* blocks = args_.block_table + task_.sequence * args_.table_width;
    const int64_t block_size = args_.cache.block_size;
    const int64_t last = (visible_[task_.rows - 1] - 1) / kLanes * kLanes;
    for (int64_t i = 0; i < kLocatedRuns; ++i) {
      const int64_t position = std::min(start + i * kLanes, last);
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
  void attend(int64_t first_row, int64_t start) {
    const int64_t count = std::min(visible_[first_row + Rows - 1] - start, kSegment);
    if (count <= 0) return;
    score<Rows>(first_row, count);
    for (int row = 0; row < Rows; ++row) {
      soften(first_row + row, scores_ + row * kSegment, visible_[first_row + row] - start, count);
    }
    constexpr int kPanels = tile_panels(Rows);
    int64_t panel = 0;
    for (; panel + kPanels <= cache_.value_panels(); panel += kPanels) {
      add_values<Rows, kPanels>(first_row, panel, count);
    }
    for (; panel < cache_.value_panels(); ++panel) add_values<Rows, 1>(first_row, panel, count);
  }

  static Prefetch fetch_instead(const T* current, const T* wanted) {
    const auto offset = reinterpret_cast<intptr_t>(wanted) - reinterpret_cast<intptr_t>(current);
    return {offset, 2 * kLanes * sizeof(T)};
  }

  template <int Rows>
  __attribute__((noinline)) void score(int64_t first_row, int64_t count) {
    constexpr int kPanels = tile_panels(Rows);
    for (int64_t run = 0; run * kLanes < count; run += kPanels) {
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

  // Turns a row's first `visible` scores into weights and the rest of `count` into zeros.
  void soften(int64_t row, float* scores, int64_t visible, int64_t count) {
    const int64_t padded = ceil_div(count, kLanes) * kLanes;
    std::fill(scores + std::clamp<int64_t>(visible, 0, padded), scores + padded, -kInfinity);
    Vec peaks = splat(peaks_[row]);
    for (int64_t i = 0; i < padded; i += kLanes) peaks = max(peaks, load(scores + i));
    const float peak = lane_max(peaks);
    Vec totals = splat(0);
    for (int64_t i = 0; i < padded; i += kLanes) {
      const Vec weights = exp(load(scores + i) - splat(peak));
      store(scores + i, weights);
      totals = totals + weights;
    }
    if (peak != peaks_[row] && totals_[row] != 0) {
      const float shrink = exp(splat(peaks_[row] - peak)).part[0][0];
      totals_[row] *= shrink;
      for (int64_t i = 0; i < padded_size_; ++i) outputs_[row * padded_size_ + i] *= shrink;
    }
    totals_[row] += lane_sum(totals);
    peaks_[row] = peak;
  }

  template <int Rows, int Panels>
  __attribute__((noinline)) void add_values(int64_t first_row, int64_t first_panel, int64_t count) {
    float* const outputs = outputs_ + first_row * padded_size_ + first_panel * kLanes;
    Vec sums[Rows][Panels];
    NPU_UNROLL
    for (int row = 0; row < Rows; ++row) {
      NPU_UNROLL
      for (int i = 0; i < Panels; ++i) sums[row][i] = load(outputs + row * padded_size_ + i * kLanes);
    }
    for (int64_t run = 0; run * kLanes < count; ++run) {
      const T* panels[Panels];
      NPU_UNROLL
      for (int i = 0; i < Panels; ++i) {
        panels[i] = value_runs_[run] + (first_panel + i) * value_panel_stride_;
      }
      accumulate(sums, scores_ + run * kLanes, kSegment, panels,
                 std::min<int64_t>(count - run * kLanes, kLanes),
                 fetch_instead(value_runs_[run], value_runs_[run + kValueRunsAhead]));
    }
    NPU_UNROLL
    for (int row = 0; row < Rows; ++row) {
      NPU_UNROLL
      for (int i = 0; i < Panels; ++i) store(outputs + row * padded_size_ + i * kLanes, sums[row][i]);
    }
  }

  static constexpr int64_t kValueRunsAhead = 3;
  // A segment's runs of 16 tokens, and those that are prefetched past its end.
  static constexpr int64_t kLocatedRuns = kSegment / kLanes + tile_panels(1);

  const PagedAttention& args_;
  const Task task_;
  const HeadCache<T> cache_;
  const int64_t head_size_, rope_size_, padded_size_, value_panel_stride_, group_;
  float *const scores_, *const queries_, *const outputs_;
  int64_t visible_[kRowsPerTask];
  float peaks_[kRowsPerTask], totals_[kRowsPerTask];
  const T *key_runs_[kLocatedRuns], *value_runs_[kLocatedRuns];
};

Error check(const PagedAttention& args) {
  for (int64_t sequence = 0; sequence < args.sequences; ++sequence) {
    const int64_t queries = args.query_ends[sequence] - query_begin(args, sequence);
    const int64_t context = args.context_lens[sequence];
    if (queries < 1 || args.query_ends[sequence] > args.rows) {
      return "paged_attention: the query lengths do not match the tokens";
    }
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

}  // namespace

Error run(const WriteKv& args, ThreadPool& pool) {
  if (!all_within(args.slots, args.rows, 0, args.cache.blocks * args.cache.block_size)) {
    return "write_kv: a slot is outside the cache";
  }
  args.cache.element == Element::kHalf ? write<Half>(args, pool) : write<float>(args, pool);
  return nullptr;
}

Error run(const PagedAttention& args, ThreadPool& pool) {
  if (Error error = check(args)) return error;
  const int64_t group = args.query_heads / args.cache.kv_heads;
  std::vector<Task> tasks;
  for (int64_t sequence = 0; sequence < args.sequences; ++sequence) {
    const int64_t rows = (args.query_ends[sequence] - query_begin(args, sequence)) * group;
    for (int64_t kv_head = 0; kv_head < args.cache.kv_heads; ++kv_head) {
      for (int64_t row = 0; row < rows; row += kRowsPerTask) {
        tasks.push_back({sequence, kv_head, row, std::min(rows - row, kRowsPerTask)});
      }
    }
  }
  pool.parallel_for(tasks.size(), [&](int64_t index) {
    if (args.cache.element == Element::kHalf) return TaskAttention<Half>(args, tasks[index]).run();
    TaskAttention<float>(args, tasks[index]).run();
  });
  return nullptr;
}

}  // namespace npu
