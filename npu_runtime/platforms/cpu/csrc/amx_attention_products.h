// Attention's two matrix products on AMX, for a bfloat16 cache. The interface is that of VectorProducts.
//
// Each instruction adds up 32 features, or 32 tokens from a fixed position of the segment, and a row's sums
// do not depend on the other rows. A decode row takes the same instructions in shorter tiles, so its result
// is that of a prefill.
#pragma once

#include "run_queue.h"

namespace npu {

class AmxProducts {
 public:
  using Stored = BFloat16;
  static constexpr int kTileRows = 2 * isa::kAmxRows;
  // Enough rows to pay for copying a segment's values.
  static constexpr int64_t kRowsPerTask = 3 * kTileRows;

  AmxProducts(const HeadCache& cache, int64_t task_rows, RunQueue& queue)
      : tiles_(std::min<int64_t>(task_rows, isa::kAmxRows)),
        cache_(cache),
        queue_(queue),
        key_tails_(scratch<Operand>(kPaddedRuns + kSegmentRuns / 2 * cache.value_panels())),
        values_(key_tails_ + kPaddedRuns) {}

  // The products of the last tile may read and write spare rows, up to kTileRows in all.
  static Range tile_of(int64_t task_rows, int64_t tile) {
    return {tile * kTileRows, std::min((tile + 1) * kTileRows, task_rows)};
  }

  // Keys are operands as they lie in the cache. Only a last group of fewer than 32 features needs padding.
  void prepare_keys(const Segment& segment) {
    const int64_t tail_size = cache_.key_size() % kGroup * kLanes;
    if (tail_size == 0) return;
    for (int64_t run = segment.runs.begin; run < segment.runs.end; ++run) {
      key_tails_[run] = {};
      std::copy_n(key_group(segment, run, cache_.key_size() / kGroup), tail_size, key_tails_[run].elements);
    }
  }

  // An operand needs 32 tokens at an even stride, and two runs may lie in any two blocks. So it is a copy.
  void prepare_values(const Segment& segment) {
    const Range groups = units_of(segment.tokens, kGroup);
    for (int64_t run = 2 * groups.begin; run < 2 * groups.end; ++run) {
      for (int64_t panel = 0; panel < cache_.value_panels(); ++panel) {
        BFloat16* const square = values_of(panel, run / 2) + run % 2 * kSquare;
        if (run >= segment.runs.begin && run < segment.runs.end) {
          queue_.fetch(kSquare * sizeof(BFloat16));
          segment.copy_clean_values(square, run, panel);
        } else {
          std::fill_n(square, kSquare, BFloat16{});
        }
      }
    }
  }

  void score(WordRows scores, WordRows queries, int64_t rows, const Segment& segment, Range tokens) {
    const int64_t whole_groups = cache_.key_size() / kGroup;
    const auto keys_of = [&](int64_t run, int64_t group) {
      queue_.fetch(sizeof(Operand));
      return group < whole_groups ? key_group(segment, run, group) : key_tails_[run].elements;
    };
    multiply(scores, queries, rows, units_of(tokens, kLanes), units_of({0, cache_.key_size()}, kGroup),
             keys_of);
  }

  void add_values(WordRows sums, WordRows weights, int64_t rows, const Segment&, Range tokens) {
    multiply(sums, weights, rows, {0, cache_.value_panels()}, units_of(tokens, kGroup),
             [&](int64_t panel, int64_t group) { return values_of(panel, group); });
  }

 private:
  using Tiles = isa::Tiles;

  // A group of 32 rows of a panel, which fills one tile register.
  struct Operand {
    BFloat16 elements[kGroup * kLanes];
  };

  static const BFloat16* key_group(const Segment& segment, int64_t run, int64_t group) {
    return static_cast<const BFloat16*>(segment.keys[run]) + group * kGroup * kLanes;
  }

  BFloat16* values_of(int64_t panel, int64_t group) const {
    return values_[panel * kSegmentRuns / 2 + group].elements;
  }

  // Multiplies the rows of x by two panels at a time. `operand_of(panel, group)` locates a part of a panel.
  template <class OperandOf>
  static void multiply(WordRows out, WordRows x, int64_t rows, Range panels, Range groups,
                       const OperandOf& operand_of) {
    const bool two_row_tiles = rows > isa::kAmxRows;
    const int64_t x_bytes = x.stride * sizeof(float);
    const int64_t out_bytes = out.stride * sizeof(float);
    for (int64_t panel = panels.begin; panel < panels.end; panel += 2) {
      const bool two_panels = panel + 1 < panels.end;
      Tiles::clear_sums<0, 0>();
      if (two_row_tiles) Tiles::clear_sums<1, 0>();
      if (two_panels) Tiles::clear_sums<0, 1>();
      if (two_panels && two_row_tiles) Tiles::clear_sums<1, 1>();
      for (int64_t group = groups.begin; group < groups.end; ++group) {
        const int64_t first_word = group * kGroup / 2;
        Tiles::load_inputs<0>(x[0] + first_word, x_bytes);
        Tiles::load_weights<0>(operand_of(panel, group));
        Tiles::add_bfloat16_products<0, 0>();
        if (two_row_tiles) {
          Tiles::load_inputs<1>(x[isa::kAmxRows] + first_word, x_bytes);
          Tiles::add_bfloat16_products<1, 0>();
        }
        if (two_panels) {
          Tiles::load_weights<1>(operand_of(panel + 1, group));
          Tiles::add_bfloat16_products<0, 1>();
          if (two_row_tiles) Tiles::add_bfloat16_products<1, 1>();
        }
      }
      const int64_t column = panel * kLanes;
      Tiles::store_sums<0, 0>(out[0] + column, out_bytes);
      if (two_row_tiles) Tiles::store_sums<1, 0>(out[isa::kAmxRows] + column, out_bytes);
      if (two_panels) Tiles::store_sums<0, 1>(out[0] + column + kLanes, out_bytes);
      if (two_panels && two_row_tiles)
        Tiles::store_sums<1, 1>(out[isa::kAmxRows] + column + kLanes, out_bytes);
    }
  }

  const Tiles tiles_;
  const HeadCache& cache_;
  RunQueue& queue_;
  Operand *const key_tails_, *const values_;
};

}  // namespace npu
