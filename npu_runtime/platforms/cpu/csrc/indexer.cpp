// Chooses the positions that sparse attention reads.
//
// Scores come from attention's product of queries and keys, and add up over the heads in order. So a score
// is the same in any batch, and threads can share a long context. Tokens go in waves whose scores fit the
// shared memory: all threads score a wave, and then each of its tokens takes its best positions.
#include <numeric>

#include "head_encoding.h"
#include "paged_kernels.h"

namespace npu {
namespace {

// As many tokens share a pass over the keys as have this many heads together.
constexpr int64_t kHeadsPerPass = 256;

// Successive tokens of one sequence, and some segments of their context.
struct ScoringTask {
  int64_t sequence;
  Range tokens, segments;
  // Where the scores of the first token start in the shared memory, and those of each next one after that.
  int64_t offset, stride;
};

// Turns scores into integers of the same order, in place. A NaN is the best of all, as it is in PyTorch.
void rank_scores(float* scores, int64_t count) {
  for (int64_t i = 0; i < count; i += kRegisterLanes) {
    const auto bits = read_unaligned<isa::Ints>(scores + i);
    const isa::Ints magnitudes = bits & INT32_MAX;
    const isa::Ints numbers = bits < 0 ? -magnitudes : magnitudes;
    const isa::Ints ranks = magnitudes > bit_cast<int32_t>(kInfinity) ? isa::Ints{} + INT32_MAX : numbers;
    std::memcpy(scores + i, &ranks, sizeof(ranks));
  }
}

// `Products` is VectorProducts or AmxProducts. A row is one head of one token.
template <class Products>
class TaskScores {
 public:
  TaskScores(const ChoosePositions& args, const ScoringTask& task, float* shared)
      : args_(args),
        task_(task),
        rows_(task.tokens.size() * args.heads),
        positions_{0, args.batch.position_of(task.sequence, task.tokens.end)},
        totals_{shared + task.offset, task.stride},
        cache_(args.cache, 0),
        products_(cache_, rows_, queue_) {
    const int64_t query_size = gathered_size(args.cache.head_size);
    tile_scores_ = {scratch<float>(kTileRows * kScoresStride + round_up(rows_, kTileRows) * query_size),
                    kScoresStride};
    queries_ = {tile_scores_[kTileRows], query_size};
  }

  void run() {
    prepare_queries();
    for (int64_t index = task_.segments.begin; index < task_.segments.end; ++index) {
      locate(index);
      score({totals_.start + index * kSegmentKeys, totals_.stride});
    }
  }

 private:
  static constexpr int kTileRows = Products::kTileRows;

  void prepare_queries() {
    const int64_t size = args_.cache.head_size;
    for (int64_t row = 0; row < rows_; ++row) {
      const float* const heads = args_.query + (task_.tokens.begin + row / args_.heads) * args_.query_stride;
      gather_head(queries_[row], heads + row % args_.heads * size, size, nullptr, 0, 1);
      if constexpr (std::is_same_v<typename Products::Stored, BFloat16>)
        round_to_floats<BFloat16>(queries_[row], size);
    }
  }

  void locate(int64_t index) {
    const int32_t* const blocks = args_.batch.blocks_of(task_.sequence);
    segment_.locate(cache_, blocks, positions_, index);
    queue_.restart(segment_, cache_, index == task_.segments.begin);
    if (index + 1 < task_.segments.end) {
      Segment next;
      next.locate(cache_, blocks, positions_, index + 1);
      queue_.add(next, cache_);
    }
  }

  // A token also gets scores for some keys after its own, which nothing reads.
  void score(WordRows totals) {
    const int64_t count = segment_.runs.end * kLanes;
    products_.prepare_keys(segment_);
    int64_t token = 0;
    int64_t head = 0;
    for (int64_t tile = 0; tile < ceil_div(rows_, kTileRows); ++tile) {
      const Range rows = Products::tile_of(rows_, tile);
      products_.score(tile_scores_, queries_.from(rows.begin), rows.size(), segment_, segment_.tokens);
      for (int64_t row = 0; row < rows.size(); ++row) {
        if (head == 0) std::fill_n(totals[token], count, 0.0f);
        const float weight = args_.weights[(task_.tokens.begin + token) * args_.weights_stride + head];
        add_head(totals[token], tile_scores_[row], weight, count);
        if (++head == args_.heads) {
          rank_scores(totals[token++], count);
          head = 0;
        }
      }
    }
  }

  static NPU_INLINE void add_head(float* totals, const float* scores, float weight, int64_t count) {
    for (int64_t i = 0; i < count; i += kLanes) {
      store(totals + i, multiply_add(zero_below(load(scores + i), 0), splat(weight), load(totals + i)));
    }
  }

  const ChoosePositions& args_;
  const ScoringTask& task_;
  const int64_t rows_;
  const Range positions_;
  const WordRows totals_;
  const HeadCache cache_;
  RunQueue queue_;
  Products products_;
  Segment segment_;
  WordRows tile_scores_, queries_;
};

int64_t count_at_least(const float* ranks, int64_t count, int32_t least) {
  isa::Ints sums = {};
  int64_t i = 0;
#pragma GCC unroll 4
  for (; i + kRegisterLanes <= count; i += kRegisterLanes) {
    // A comparison gives -1 where it holds.
    sums -= read_unaligned<isa::Ints>(ranks + i) >= least;
  }
  int64_t total = fold_register(sums, [](auto a, auto b) { return a + b; });
  for (; i < count; ++i) total += read_unaligned<int32_t>(ranks + i) >= least;
  return total;
}

// Lists the `wanted` best of more than that many positions. Bisection finds their cut-off in at most 32
// passes.
void list_best(int32_t* out, int64_t wanted, const float* ranks, int64_t count) {
  // Too many ranks reach `low`. The `sure` ones that reach `high` are all taken.
  int64_t low = INT32_MIN;
  int64_t high = int64_t{INT32_MAX} + 1;
  int64_t sure = 0;
  while (sure < wanted && high - low > 1) {
    const int64_t middle = low + (high - low) / 2;
    const int64_t reaching = count_at_least(ranks, count, middle);
    if (reaching > wanted) {
      low = middle;
    } else {
      high = middle;
      sure = reaching;
    }
  }
  int64_t ties = wanted - sure;
  for (int64_t position = 0, taken = 0; taken < wanted; ++position) {
    const int32_t rank = read_unaligned<int32_t>(ranks + position);
    out[taken] = position;
    taken += rank >= high;
    if (rank == low && ties > 0) {
      ++taken;
      --ties;
    }
  }
}

// The tokens whose scores are in memory at the same time.
template <class Products>
class Wave {
 public:
  Wave(const ChoosePositions& args, ThreadPool& pool) : args_(args), pool_(pool) {}

  // Adds as many of these tokens as can share a pass over the keys, and returns their number.
  int64_t add(int64_t sequence, Range tokens) {
    tokens.end = std::min(tokens.end, tokens.begin + ceil_div(kHeadsPerPass, args_.heads));
    const int64_t stride = round_up(args_.batch.position_of(sequence, tokens.end), kLanes);
    tokens.end = std::min(tokens.end, tokens.begin + std::max<int64_t>(kMostSharedFloats / stride, 1));
    if (floats_ + tokens.size() * stride > kMostSharedFloats) finish();
    const Range segments = units_of({0, args_.batch.position_of(sequence, tokens.end)}, kSegmentKeys);
    passes_.push_back({sequence, tokens, segments, floats_, stride});
    for (int64_t token = tokens.begin; token < tokens.end; ++token) {
      choices_.push_back({token, args_.batch.position_of(sequence, token) + 1, floats_});
      floats_ += stride;
    }
    return tokens.size();
  }

  void finish() {
    float* const shared = shared_floats(floats_);
    const std::vector<ScoringTask> tasks = cut_passes();
    pool_.parallel_for(tasks.size(),
                       [&](int64_t index) { TaskScores<Products>(args_, tasks[index], shared).run(); });
    pool_.parallel_for(choices_.size(), [&](int64_t index) {
      const Choice& choice = choices_[index];
      list_best(args_.out + choice.token * args_.count, args_.count, shared + choice.offset, choice.context);
    });
    passes_.clear();
    choices_.clear();
    floats_ = 0;
  }

 private:
  struct Choice {
    int64_t token, context, offset;
  };

  std::vector<ScoringTask> cut_passes() const {
    std::vector<ScoringTask> tasks;
    for (ScoringTask task : passes_) {
      const int64_t segments = task.segments.size();
      const int64_t parts =
          parts_to_share(segments, task.tokens.size() * task.stride, floats_, pool_.threads());
      for (int64_t part = 0; part < parts; ++part) {
        task.segments = part_of(segments, parts, part);
        tasks.push_back(task);
      }
    }
    return tasks;
  }

  const ChoosePositions& args_;
  ThreadPool& pool_;
  std::vector<ScoringTask> passes_;
  std::vector<Choice> choices_;
  int64_t floats_ = 0;
};

template <class Products>
void choose_with(const ChoosePositions& args, ThreadPool& pool) {
  Wave<Products> wave(args, pool);
  for (int64_t sequence = 0; sequence < args.batch.sequences; ++sequence) {
    Range tokens = rows_of(args.batch.query_ends, sequence);
    // A context that fits in the list needs no scores.
    for (; tokens.size() > 0 && args.batch.position_of(sequence, tokens.begin) < args.count; ++tokens.begin) {
      int32_t* const out = args.out + tokens.begin * args.count;
      int32_t* const padding = out + args.batch.position_of(sequence, tokens.begin) + 1;
      std::iota(out, padding, 0);
      std::fill(padding, out + args.count, kNoPosition);
    }
    while (tokens.size() > 0) tokens.begin += wave.add(sequence, tokens);
  }
  wave.finish();
}

}  // namespace

Error run(const ChoosePositions& args, ThreadPool& pool) {
  if (args.count < 1 || args.heads < 1) return "choose_positions: it needs a head and a position to choose";
  if (args.cache.element == Element::kInt8) return "choose_positions: the keys must be floats";
  if (Error error = check_contexts(args.batch, args.cache)) return error;
  return with_cache_element(args.cache, [&](auto element) {
    using T = decltype(element);
    if constexpr (!kIsInt8<T>) choose_with<ProductsFor<T>>(args, pool);
  });
}

}  // namespace npu
