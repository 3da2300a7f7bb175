// Adds the LoRA update of each row's adapter to a linear layer's outputs.
//
// Rows are grouped by adapter, so a decode step reads each adapter once, as one stream, and no other at all.
// Each sum has a fixed order, whichever rows share its tile. A row without an adapter is not touched.
//
// A slot holds its matrices end to end, in groups of 32 weights. First come the down matrices of all modules,
// as [ranks / 4, input groups, 4]. Then comes the up matrix of each segment, as [output groups, rank].
#include <numeric>

#include "product.h"
#include "tile.h"

namespace npu {
namespace {

constexpr int kRanksInTile = 4, kTileRows = kParts == 1 ? 4 : 1;
constexpr int64_t kMostAdaptedRows = 32, kLeastTasksPerThread = 4;
constexpr int64_t kPrefetchBytes = 4096;

// Some rows that have the same adapter.
struct Run {
  int64_t slot;
  Range places;
};

struct RowsByAdapter {
  explicit RowsByAdapter(const AddLora& args) {
    std::vector<int64_t> starts(args.lora.count + 1);
    const auto each_adapted_row = [&](auto body) {
      for (int64_t row = 0; row < args.rows; ++row) {
        if (args.slots[row] != kNoAdapter) body(row, args.slots[row] - kFirstAdapterSlot);
      }
    };
    each_adapted_row([&](int64_t, int64_t slot) { ++starts[slot + 1]; });
    std::partial_sum(starts.begin(), starts.end(), starts.begin());
    for (int64_t slot = 0; slot < args.lora.count; ++slot) {
      for (int64_t place = starts[slot]; place < starts[slot + 1]; place += kMostAdaptedRows) {
        runs.push_back({slot, {place, std::min(place + kMostAdaptedRows, starts[slot + 1])}});
      }
    }
    rows.resize(starts.back());
    each_adapted_row([&](int64_t row, int64_t slot) { rows[starts[slot]++] = row; });
  }

  std::vector<int64_t> rows;  // of each place
  std::vector<Run> runs;
};

template <class T>
NPU_INLINE void fetch_ahead_of_group(const T* weights) {
  NPU_UNROLL
  for (int64_t line = 0; line < int64_t{kGroup * sizeof(T)}; line += kCacheLine) {
    prefetch(weights, kPrefetchBytes + line);
  }
}

template <int Rows, class T>
NPU_INLINE void add_down_group(Vec (&sums)[Rows][kRanksInTile], const float* const (&x)[Rows], int64_t k,
                               const T* weights) {
  NPU_UNROLL
  for (int rank = 0; rank < kRanksInTile; ++rank, weights += kGroup) {
    fetch_ahead_of_group(weights);
    const Vec low = load_row<0>(weights), high = load_row<1>(weights);
    NPU_UNROLL
    for (int row = 0; row < Rows; ++row) {
      sums[row][rank] = multiply_add(load(x[row] + k), low, sums[row][rank]);
      sums[row][rank] = multiply_add(load(x[row] + k + kLanes), high, sums[row][rank]);
    }
  }
}

// One run's work. `reduced` has a row of `stride` floats for each of its rows.
template <class T>
class AdapterProduct {
 public:
  AdapterProduct(const AddLora& args, const RowsByAdapter& grouping, const Run& run, float* reduced)
      : args_(args),
        rows_(grouping.rows.data() + run.places.begin),
        num_rows_(run.places.size()),
        weights_(static_cast<const T*>(args.lora.weights) + run.slot * args.lora.slot_elements),
        ranks_(args.lora.ranks + run.slot * args.lora.modules),
        depth_(round_up(args.lora.in_features, kGroup)),
        reduced_(reduced),
        stride_(stride_of(args)) {}

  static int64_t stride_of(const AddLora& args) { return args.lora.modules * args.lora.max_rank; }

  // Computes this part of the reduced features.
  void project_down(int64_t part, int64_t parts) const {
    const Range tiles = part_of(ranks_before(args_.lora.modules) / kRanksInTile, parts, part);
    each_tile_of_rows([&](auto count, int64_t first) { down_tiles<count>(first, tiles); });
  }

  // Adds to this part of each segment's outputs.
  void project_up(int64_t part, int64_t parts) const {
    const T* weights = weights_ + ranks_before(args_.lora.modules) * depth_;
    int64_t start = 0;
    for (int64_t index = 0; index < args_.lora.num_segments; ++index) {
      const LoraSegment segment = args_.lora.segments[index];
      const int64_t groups = ceil_div(segment.width, kGroup), rank = ranks_[segment.module];
      if (rank > 0) {
        each_tile_of_rows([&](auto count, int64_t first) {
          up_groups<count>(first, weights, segment, start, part_of(groups, parts, part));
        });
      }
      weights += groups * rank * kGroup;
      start += segment.width;
    }
  }

 private:
  int64_t ranks_before(int64_t module) const { return std::accumulate(ranks_, ranks_ + module, int64_t{0}); }

  template <class Body>
  void each_tile_of_rows(const Body& body) const {
    for (int64_t first = 0; first < num_rows_; first += kTileRows) {
      with_tile_rows<kTileRows>(std::min<int64_t>(num_rows_ - first, kTileRows),
                                [&](auto count) { body(count, first); });
    }
  }

  template <int Rows>
  NPU_NOINLINE void down_tiles(int64_t first, Range tiles) const {
    const int64_t width = args_.lora.in_features, whole = width / kGroup * kGroup;
    const float *x[Rows], *tails[Rows];
    float padded[Rows][kGroup] = {};
    for (int row = 0; row < Rows; ++row) {
      x[row] = args_.x + rows_[first + row] * args_.x_stride;
      std::copy(x[row] + whole, x[row] + width, padded[row]);
      tails[row] = padded[row];
    }
    for (int64_t tile = tiles.begin; tile < tiles.end; ++tile) {
      const T* const weights = weights_ + tile * kRanksInTile * depth_;
      Vec sums[Rows][kRanksInTile] = {};
      for (int64_t k = 0; k < whole; k += kGroup) add_down_group(sums, x, k, weights + k * kRanksInTile);
      if (whole < width) add_down_group(sums, tails, 0, weights + whole * kRanksInTile);
      NPU_UNROLL
      for (int row = 0; row < Rows; ++row) {
        float* const to = reduced_ + (first + row) * stride_ + tile * kRanksInTile;
        NPU_UNROLL
        for (int rank = 0; rank < kRanksInTile; ++rank) to[rank] = lane_sum(sums[row][rank]);
      }
    }
  }

  template <int Rows>
  NPU_NOINLINE void up_groups(int64_t first, const T* weights, LoraSegment segment, int64_t start,
                              Range groups) const {
    const int64_t rank = ranks_[segment.module];
    const float* const reduced = reduced_ + first * stride_ + ranks_before(segment.module);
    weights += groups.begin * rank * kGroup;
    for (int64_t column = groups.begin * kGroup; column < groups.end * kGroup; column += kGroup) {
      Vec sums[Rows][2] = {};
      for (int64_t feature = 0; feature < rank; ++feature, weights += kGroup) {
        fetch_ahead_of_group(weights);
        const Vec low = load_row<0>(weights), high = load_row<1>(weights);
        NPU_UNROLL
        for (int row = 0; row < Rows; ++row) {
          const Vec factor = splat(reduced[row * stride_ + feature]);
          sums[row][0] = multiply_add(factor, low, sums[row][0]);
          sums[row][1] = multiply_add(factor, high, sums[row][1]);
        }
      }
      NPU_UNROLL
      for (int row = 0; row < Rows; ++row) {
        float* const out = args_.out + rows_[first + row] * args_.out_stride + start + column;
        NPU_UNROLL
        for (int half = 0; half < 2; ++half) {
          const int64_t left = segment.width - column - half * kLanes;
          if (left <= 0) continue;
          float* const to = out + half * kLanes;
          store_up_to(to, left, load_up_to(to, left) + sums[row][half]);
        }
      }
    }
  }

  const AddLora& args_;
  const int64_t* rows_;
  int64_t num_rows_;
  const T* weights_;
  const int32_t* ranks_;
  int64_t depth_;
  float* reduced_;
  int64_t stride_;
};

template <class T>
void add_updates(const AddLora& args, const RowsByAdapter& grouping, ThreadPool& pool) {
  const int64_t runs = grouping.runs.size(), stride = AdapterProduct<T>::stride_of(args);
  const int64_t parts = pool.threads() == 1 ? 1 : ceil_div(kLeastTasksPerThread * pool.threads(), runs);
  if (parts == 1) {
    // A thread takes a run through both products, so no thread waits between them.
    return pool.parallel_for(runs, [&](int64_t index) {
      const AdapterProduct<T> product(args, grouping, grouping.runs[index],
                                      scratch<float>(kMostAdaptedRows * stride));
      product.project_down(0, 1);
      product.project_up(0, 1);
    });
  }
  float* const reduced = scratch<float>(grouping.rows.size() * stride);
  const auto product_of = [&](int64_t task) {
    const Run& run = grouping.runs[task / parts];
    return AdapterProduct<T>(args, grouping, run, reduced + run.places.begin * stride);
  };
  pool.parallel_for(runs * parts, [&](int64_t task) { product_of(task).project_down(task % parts, parts); });
  pool.parallel_for(runs * parts, [&](int64_t task) { product_of(task).project_up(task % parts, parts); });
}

}  // namespace

Error run(const AddLora& args, ThreadPool& pool) {
  const LoraSlots& lora = args.lora;
  if (!all_within(args.slots, args.rows, kNoAdapter, kFirstAdapterSlot + lora.count)) {
    return "add_lora: a slot is outside the adapters";
  }
  if (!all_within(lora.ranks, lora.count * lora.modules, 0, lora.max_rank + 1)) {
    return "add_lora: a rank is larger than its slot";
  }
  const RowsByAdapter grouping(args);
  if (grouping.runs.empty()) return nullptr;
  with_float_type(lora.element, [&](auto weight) { add_updates<decltype(weight)>(args, grouping, pool); });
  return nullptr;
}

}  // namespace npu
