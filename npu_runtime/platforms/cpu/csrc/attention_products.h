// Attention's two matrix products in vector registers: queries times keys, and weights times values.
//
// A row of queries or weights has one four-byte word for each step of a panel: a float, two bfloat16, or two
// int16 if the cache is int8. Each result is one running sum over the steps, in order, so the shape of a tile
// never changes it. The sums are int32 if the cache is int8, and otherwise float.
#pragma once

#include "run_queue.h"

namespace npu {

// The arithmetic of one step of a product with a cache of T.
template <class T>
struct CacheStep {
  using Operand = isa::Floats;
  using Sum = isa::Floats;

  static NPU_INLINE Operand load_panel(const float* from) { return read_unaligned<Operand>(from); }
  static NPU_INLINE Operand load_panel(const Half* from) { return isa::widen(from); }
  static NPU_INLINE Operand load_word(const float* word) { return isa::splat(*word); }
  static NPU_INLINE void add(Sum& sum, Operand panel, Operand x) { sum = isa::multiply_add(x, panel, sum); }
};

template <>
struct CacheStep<int8_t> {
  using Operand = isa::Ints;
  using Sum = isa::Ints;

  static NPU_INLINE Operand load_panel(const int8_t* from) { return isa::widen_to_shorts(from); }
  static NPU_INLINE Operand load_word(const float* word) { return Operand{} + read_unaligned<int32_t>(word); }
  static NPU_INLINE void add(Sum& sum, Operand panel, Operand x) { sum = isa::dot_shorts(panel, x, sum); }
};

#ifdef NPU_DOTS_BFLOAT16
template <>
struct CacheStep<BFloat16> {
  using Operand = isa::Ints;
  using Sum = isa::Floats;

  static NPU_INLINE Operand load_panel(const BFloat16* from) { return read_unaligned<Operand>(from); }
  static NPU_INLINE Operand load_word(const float* word) { return Operand{} + read_unaligned<int32_t>(word); }
  static NPU_INLINE void add(Sum& sum, Operand panel, Operand x) { isa::add_pair_product(sum, panel, x); }
};
#endif

template <class T>
class VectorProducts {
 public:
  using Stored = T;
  static constexpr int kTileRows = 6;
  static constexpr int64_t kRowsPerTask = 8 * kTileRows;

  VectorProducts(const HeadCache& cache, int64_t /*task_rows*/, RunQueue& queue)
      : cache_(cache), queue_(queue) {}

  static Range tile_of(int64_t task_rows, int64_t tile) {
    return part_of(task_rows, ceil_div(task_rows, kTileRows), tile);
  }

  void prepare_keys(const Segment&) {}

  // Products read only the steps that hold a task's tokens. In bfloat16 the first and the last step may hold
  // a stale slot too, so their runs are replaced by clean copies. Stale integers are harmless.
  void prepare_values(Segment& segment) {
    if constexpr (std::is_same_v<T, BFloat16>) {
      enum class CleanByte : char {};
      const int64_t run_size = cache_.value_panels() * kSquare;
      T* copy = reinterpret_cast<T*>(scratch<CleanByte>(2 * run_size * sizeof(T)));
      for (const int64_t edge : {segment.tokens.begin, segment.tokens.end}) {
        if (edge % 2 == 0) continue;
        for (int64_t panel = 0; panel < cache_.value_panels(); ++panel) {
          segment.copy_clean_values(copy + panel * kSquare, edge / kLanes, panel);
        }
        segment.values[edge / kLanes] = copy;
        copy += run_size;
      }
    }
  }

  void score(WordRows scores, WordRows queries, int64_t rows, const Segment& segment, Range tokens) {
    const Range runs = units_of(tokens, kLanes);
    const Product product{scores, queries, segment.keys, true, {0, cache_.key_size() / kStepRows<T>}};
    with_tile_rows<kTileRows>(rows, [&](auto tile_rows) {
      constexpr int kPanels = tile_panels(tile_rows);
      for (int64_t run = runs.begin; run < runs.end; run += kPanels)
        multiply<tile_rows, kPanels>(product, run);
    });
  }

  void add_values(WordRows sums, WordRows weights, int64_t rows, const Segment& segment, Range tokens) {
    const Product product{sums, weights, segment.values, false, units_of(tokens, kStepRows<T>)};
    with_tile_rows<kTileRows>(rows, [&](auto tile_rows) {
      constexpr int kPanels = tile_panels(tile_rows);
      int64_t panel = 0;
      for (; panel + kPanels <= cache_.value_panels(); panel += kPanels) {
        multiply<tile_rows, kPanels>(product, panel);
      }
      for (; panel < cache_.value_panels(); ++panel) multiply<tile_rows, 1>(product, panel);
    });
  }

 private:
  using Step = CacheStep<T>;
  static constexpr int64_t kStepSize = kStepRows<T> * kLanes;
  static constexpr int64_t kSquareSteps = kSquare / kStepSize;

  struct Product {
    WordRows out, x;
    void* const* runs;
    // A panel of keys lies in one run. A panel of values has one square in each run.
    bool panels_are_runs;
    Range steps;
  };

  template <int Rows, int Panels>
  NPU_NOINLINE void multiply(const Product& product, int64_t first_panel) {
    constexpr int64_t kStepBytes = kStepSize * sizeof(T);
    typename Step::Sum sums[Rows][Panels * kParts] = {};
    const int64_t x_stride = product.x.stride;
    const Range steps = product.steps;
    for (int64_t square = steps.begin / kSquareSteps; square * kSquareSteps < steps.end; ++square) {
      const T* panels[Panels];
      NPU_UNROLL
      for (int i = 0; i < Panels; ++i) {
        const int64_t run = product.panels_are_runs ? first_panel + i : square;
        const int64_t square_in_run = product.panels_are_runs ? square : first_panel + i;
        panels[i] = static_cast<const T*>(product.runs[run]) + square_in_run * kSquare;
      }
      const RunQueue::Cursor ahead = queue_.take(Panels * kSquare * sizeof(T));
      const int64_t first_step = square * kSquareSteps;
      const int64_t end = std::min(steps.end - first_step, kSquareSteps);
#pragma GCC unroll 1
      for (int64_t step = std::max<int64_t>(steps.begin - first_step, 0); step < end; ++step) {
        NPU_UNROLL
        for (int i = 0; i < Panels; ++i) ahead.fetch<kStepBytes>(step * Panels + i);
        add_step(sums, product.x.start + first_step + step, x_stride, panels, step * kStepSize);
      }
    }
    const WordRows out = product.out;
    NPU_UNROLL
    for (int row = 0; row < Rows; ++row) {
      NPU_UNROLL
      for (int i = 0; i < Panels * kParts; ++i) {
        const typename Step::Sum sum = sums[row][i];
        std::memcpy(out[row] + first_panel * kLanes + i * kRegisterLanes, &sum, sizeof(sum));
      }
    }
  }

  template <int Rows, int Panels>
  static NPU_INLINE void add_step(typename Step::Sum (&sums)[Rows][Panels * kParts], const float* x,
                                  int64_t x_stride, const T* const (&panels)[Panels], int64_t offset) {
    // Whichever side is smaller stays in registers.
    constexpr int kHeld = Rows > Panels * kParts ? Panels * kParts : 1;
    NPU_UNROLL
    for (int first = 0; first < Panels * kParts; first += kHeld) {
      typename Step::Operand held[kHeld];
      NPU_UNROLL
      for (int i = first; i < first + kHeld; ++i) {
        held[i - first] =
            Step::load_panel(panels[i / kParts] + offset + i % kParts * kStepRows<T> * kRegisterLanes);
      }
      NPU_UNROLL
      for (int row = 0; row < Rows; ++row) {
        const typename Step::Operand word = Step::load_word(x + row * x_stride);
        NPU_UNROLL
        for (int i = 0; i < kHeld; ++i) Step::add(sums[row][first + i], held[i], word);
      }
    }
  }

  const HeadCache& cache_;
  RunQueue& queue_;
};

}  // namespace npu
