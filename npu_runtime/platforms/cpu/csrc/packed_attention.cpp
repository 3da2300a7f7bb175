// Attention within texts that lie end to end, without a cache.
//
// Each lane of a vector belongs to one query. So the keys and values are read where the projection left them,
// whatever the head size, and a softmax never sums across lanes. Blocks of queries and of keys count from the
// start of their text, so a text's result does not depend on its neighbours.
#include "kernels.h"
#include "tile.h"

namespace npu {
namespace {

// Writes the columns of `from`, times `factor`, as the rows of `to`.
void transpose_scaled(float* to, int64_t to_stride, const float* from, int64_t from_stride, int64_t rows,
                      int64_t columns, float factor) {
  using Quad = Vector<float, 4>;
  const int64_t whole_rows = rows / 4 * 4, whole_columns = columns / 4 * 4;
  for (int64_t row = 0; row < whole_rows; row += 4) {
    for (int64_t column = 0; column < whole_columns; column += 4) {
      Quad quads[4];
      NPU_UNROLL
      for (int i = 0; i < 4; ++i) quads[i] = read_unaligned<Quad>(from + (row + i) * from_stride + column);
      NPU_UNROLL
      for (int round = 0; round < 2; ++round) {
        const Quad a = quads[0], b = quads[1], c = quads[2], d = quads[3];
        quads[0] = Quad{a[0], c[0], a[1], c[1]};
        quads[1] = Quad{a[2], c[2], a[3], c[3]};
        quads[2] = Quad{b[0], d[0], b[1], d[1]};
        quads[3] = Quad{b[2], d[2], b[3], d[3]};
      }
      NPU_UNROLL
      for (int i = 0; i < 4; ++i) {
        const Quad scaled = quads[i] * factor;
        std::memcpy(to + (column + i) * to_stride + row, &scaled, sizeof(scaled));
      }
    }
  }
  for (int64_t row = whole_columns == columns ? whole_rows : 0; row < rows; ++row) {
    for (int64_t column = row < whole_rows ? whole_columns : 0; column < columns; ++column) {
      to[column * to_stride + row] = from[row * from_stride + column] * factor;
    }
  }
}

class QueryBlock {
 public:
  static constexpr int kPanels = 4;
  static constexpr int64_t kTokens = kPanels * kLanes;

  // `text` has the rows of the whole text, and `first` is the position of the block's first query.
  QueryBlock(const PackedAttention& args, Range text, int64_t head, int64_t first)
      : args_(args),
        text_(text),
        head_(head),
        first_(first),
        count_(std::min(kTokens, text.size() - first)),
        panels_(ceil_div(count_, kLanes)),
        queries_(scratch<Row>(2 * args.head_size + kTokens)),
        sums_(queries_ + args.head_size),
        scores_(sums_ + args.head_size) {}

  void attend() {
    read_queries();
    const int64_t size = args_.head_size, offset = head_ / (args_.heads / args_.kv_heads) * size;
    const int64_t end = args_.is_causal ? first_ + count_ : text_.size();
    for (int64_t begin = 0; begin < end; begin += kTokens) {
      const int64_t keys = std::min(kTokens, end - begin), row = text_.begin + begin;
      const Strided key{args_.key + row * args_.key_stride + offset, args_.key_stride, 1};
      const Strided value{args_.value + row * args_.value_stride + offset, 1, args_.value_stride};
      multiply(scores_, keys, key, queries_, size, false);
      if (args_.is_causal && begin == first_) hide_later_keys(keys);
      for (int64_t panel = 0; panel < panels_; ++panel) weigh(panel, keys, begin == 0);
      multiply(sums_, size, value, scores_, keys, begin != 0);
    }
    write_outputs();
  }

 private:
  static constexpr int kTileRows = 6, kTilePanels = tile_panels(kTileRows);

  // One number for each query of the block.
  struct Row {
    float lanes[kTokens];

    float* panel(int64_t index) { return lanes + index * kLanes; }
  };

  struct Strided {
    const float* start;
    int64_t row_stride, depth_stride;
  };

  void read_queries() {
    const int64_t size = args_.head_size;
    const float scale = args_.scale;
    for (int64_t i = 0; i < size; ++i) store(queries_[i].panel(panels_ - 1), splat(0));
    const float* const query = args_.query + (text_.begin + first_) * args_.query_stride + head_ * size;
    transpose_scaled(queries_->lanes, kTokens, query, args_.query_stride, count_, size, scale);
  }

  void hide_later_keys(int64_t keys) {
    for (int64_t key = 0; key < keys; ++key) std::fill_n(scores_[key].lanes, key, -kInfinity);
  }

  // Turns scores into weights, and brings the sums of the earlier keys to the same scale.
  void weigh(int64_t panel, int64_t keys, bool is_first) {
    Vec peak = is_first ? splat(-kInfinity) : peaks_[panel];
    for (int64_t key = 0; key < keys; ++key) peak = max(peak, load(scores_[key].panel(panel)));
    Vec total = splat(0);
    if (!is_first) {
      const Vec decay = exp(peaks_[panel] - peak);
      total = totals_[panel] * decay;
      scale_sums(panel, decay);
    }
    for (int64_t key = 0; key < keys; ++key) {
      const Vec weight = exp(load(scores_[key].panel(panel)) - peak);
      store(scores_[key].panel(panel), weight);
      total = total + weight;
    }
    peaks_[panel] = peak;
    totals_[panel] = total;
  }

  void scale_sums(int64_t panel, const Vec& factor) {
    for (int64_t i = 0; i < args_.head_size; ++i) {
      store(sums_[i].panel(panel), load(sums_[i].panel(panel)) * factor);
    }
  }

  void write_outputs() {
    const int64_t size = args_.head_size;
    for (int64_t panel = 0; panel < panels_; ++panel) scale_sums(panel, splat(1) / totals_[panel]);
    float* const out = args_.out + ((text_.begin + first_) * args_.heads + head_) * size;
    transpose_scaled(out, args_.heads * size, sums_->lanes, kTokens, size, count_, 1);
  }

  // Sets `out` to the product of `x`, which is [rows, depth], and `y`. With `adds`, it adds that to `out`.
  void multiply(Row* out, int64_t rows, Strided x, Row* y, int64_t depth, bool adds) const {
    for (int64_t panel = 0; panel < panels_; panel += kTilePanels) {
      with_tile_rows<kTilePanels>(std::min<int64_t>(kTilePanels, panels_ - panel), [&](auto panels) {
        for (int64_t row = 0; row < rows; row += kTileRows) {
          const Strided own{x.start + row * x.row_stride, x.row_stride, x.depth_stride};
          with_tile_rows<kTileRows>(std::min<int64_t>(kTileRows, rows - row), [&](auto tile_rows) {
            multiply_tile<decltype(tile_rows)::value, decltype(panels)::value>(out + row, own, y, depth,
                                                                               panel, adds);
          });
        }
      });
    }
  }

  template <int Rows, int Panels>
  NPU_NOINLINE static void multiply_tile(Row* out, Strided x, Row* y, int64_t depth, int64_t first_panel,
                                         bool adds) {
    Vec sums[Rows][Panels];
    NPU_UNROLL
    for (int row = 0; row < Rows; ++row) {
      NPU_UNROLL
      for (int i = 0; i < Panels; ++i) sums[row][i] = adds ? load(out[row].panel(first_panel + i)) : splat(0);
    }
#pragma GCC unroll 1
    for (int64_t k = 0; k < depth; ++k, x.start += x.depth_stride) {
      Vec held[Panels];
      NPU_UNROLL
      for (int i = 0; i < Panels; ++i) held[i] = load(y[k].panel(first_panel + i));
      NPU_UNROLL
      for (int row = 0; row < Rows; ++row) {
        const Vec factor = splat(x.start[row * x.row_stride]);
        NPU_UNROLL
        for (int i = 0; i < Panels; ++i) sums[row][i] = multiply_add(factor, held[i], sums[row][i]);
      }
    }
    NPU_UNROLL
    for (int row = 0; row < Rows; ++row) {
      NPU_UNROLL
      for (int i = 0; i < Panels; ++i) store(out[row].panel(first_panel + i), sums[row][i]);
    }
  }

  const PackedAttention& args_;
  const Range text_;
  const int64_t head_, first_, count_, panels_;
  // The first two have a row for each feature of the head, and the third has one for each key of a block.
  Row *const queries_, *const sums_, *const scores_;
  Vec peaks_[kPanels], totals_[kPanels];
};

}  // namespace

Error run(const PackedAttention& args, ThreadPool& pool) {
  if (!covers_rows(args.query_ends, args.texts, args.rows)) {
    return "packed_attention: the texts do not cover the rows";
  }
  struct Tasks {
    int64_t first, blocks;
  };
  Tasks* const of_texts = scratch<Tasks>(args.texts);
  int64_t count = 0;
  for (int64_t text = 0; text < args.texts; ++text) {
    of_texts[text] = {count, ceil_div(rows_of(args.query_ends, text).size(), QueryBlock::kTokens)};
    count += of_texts[text].blocks * args.heads;
  }
  pool.parallel_for(count, [&](int64_t task) {
    const auto begun = [task](const Tasks& each) { return each.first <= task; };
    const Tasks* tasks = std::partition_point(of_texts, of_texts + args.texts, begun) - 1;
    // The blocks of one head follow each other, so that its keys and values stay in the cache.
    const int64_t own = task - tasks->first, first = own % tasks->blocks * QueryBlock::kTokens;
    QueryBlock(args, rows_of(args.query_ends, tasks - of_texts), own / tasks->blocks, first).attend();
  });
  return nullptr;
}

}  // namespace npu
