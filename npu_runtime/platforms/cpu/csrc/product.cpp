// A few rows are bound by memory: each weight is read once, as several long sequential streams.
// Many rows are bound by arithmetic: a block of x stays in L2 while panels pass through L1.
#include "product.h"

#include "tile.h"

namespace npu {
namespace {

constexpr int64_t kStreamPrefetchBytes = 2048;
constexpr int64_t kBlockRows = 96;
constexpr int64_t kBlockDepth = 768;
constexpr int64_t kBlockPanels = 8;
constexpr int64_t kTasksPerThread = 8;

struct Range {
  int64_t begin, end;
  int64_t size() const { return end - begin; }
};

Range part_of(int64_t total, int64_t parts, int64_t index) {
  return {even_split(total, parts, index), even_split(total, parts, index + 1)};
}

// Adds the `depth` part of the product to one tile of the output, whose panels are `spacing` apart.
template <int Rows, int Panels, class T>
__attribute__((noinline)) void multiply_tile(const Product& args, int64_t first_row, int64_t first_panel,
                                             int64_t spacing, Range depth, Prefetch prefetch) {
  const int64_t width = args.weight.out_features;
  float* const out = args.out + first_row * args.out_stride;
  const T* panels[Panels];
  Vec sums[Rows][Panels];
  NPU_UNROLL
  for (int i = 0; i < Panels; ++i) {
    const int64_t panel = first_panel + i * spacing, column = std::min(panel * kLanes, width);
    panels[i] =
        static_cast<const T*>(args.weight.panels) + (panel * args.weight.in_features + depth.begin) * kLanes;
    const Vec bias = args.bias ? load_up_to(args.bias + column, width - column) : splat(0);
    NPU_UNROLL
    for (int row = 0; row < Rows; ++row) {
      sums[row][i] =
          depth.begin == 0 ? bias : load_up_to(out + row * args.out_stride + column, width - column);
    }
  }
  const float* x = args.x + first_row * args.x_stride + depth.begin;
  accumulate(sums, x, args.x_stride, panels, depth.size(), prefetch);
  NPU_UNROLL
  for (int i = 0; i < Panels; ++i) {
    const int64_t column = std::min((first_panel + i * spacing) * kLanes, width);
    NPU_UNROLL
    for (int row = 0; row < Rows; ++row) {
      store_up_to(out + row * args.out_stride + column, width - column, sums[row][i]);
    }
  }
}

template <class T>
void multiply_block(const Product& args, Range rows, Range panels) {
  constexpr int64_t kRowBytes = kLanes * sizeof(T);
  const int64_t in_features = args.weight.in_features;
  const int64_t slices = ceil_div(in_features, kBlockDepth);
  const int64_t tiles = ceil_div(rows.size(), kMaxTileRows);
  const int64_t stride = ceil_div(2 * kRowBytes, tiles);
  for (int64_t slice = 0; slice < slices; ++slice) {
    const Range depth = part_of(in_features, slices, slice);
    for (int64_t panel = panels.begin; panel < panels.end; ++panel) {
      // The tiles share out the fetching of the weights that come next.
      int64_t rows_to_next = in_features;
      if (panel + 1 == panels.end) {
        rows_to_next =
            slice + 1 < slices ? depth.size() - (panels.size() - 1) * in_features : in_features - depth.begin;
      }
      for (int64_t tile = 0; tile < tiles; ++tile) {
        const Range part = part_of(rows.size(), tiles, tile);
        const Prefetch prefetch{rows_to_next * kRowBytes + tile * stride * depth.size() / 2, stride};
        with_tile_rows(part.size(), [&](auto tile_rows) {
          multiply_tile<tile_rows, 1, T>(args, rows.begin + part.begin, panel, 0, depth, prefetch);
        });
      }
    }
  }
}

// How one product is cut into tasks.
struct Split {
  int64_t first_task, row_blocks, panel_blocks;
};

Split split(const Product& product, int64_t first_task, int64_t wanted_tasks) {
  const int64_t panels = ceil_div(product.weight.out_features, kLanes);
  if (product.rows <= kMaxTileRows) return {first_task, 1, ceil_div(panels, tile_panels(product.rows))};
  const int64_t row_blocks = ceil_div(product.rows, kBlockRows);
  return {first_task, row_blocks,
          std::clamp(ceil_div(wanted_tasks, row_blocks), ceil_div(panels, kBlockPanels), panels)};
}

template <class T>
void run_task(const Product& product, const Split& split, int64_t task) {
  if (product.rows > kMaxTileRows) {
    const int64_t panels = ceil_div(product.weight.out_features, kLanes);
    return multiply_block<T>(product, part_of(product.rows, split.row_blocks, task / split.panel_blocks),
                             part_of(panels, split.panel_blocks, task % split.panel_blocks));
  }
  with_tile_rows(product.rows, [&](auto rows) {
    constexpr int kPanels = tile_panels(rows);
    // A tile's panels lie far apart, so that the next task continues each of this task's streams.
    multiply_tile<rows, kPanels, T>(product, 0, task, split.panel_blocks, {0, product.weight.in_features},
                                    {kStreamPrefetchBytes / kPanels, 2 * kLanes * sizeof(T)});
  });
}

}  // namespace

void multiply(const Product* products, int64_t count, ThreadPool& pool) {
  Split* const splits = scratch<Split>(count);
  int64_t tasks = 0;
  for (int64_t i = 0; i < count; ++i) {
    splits[i] = split(products[i], tasks, ceil_div(pool.threads() * kTasksPerThread, count));
    tasks += splits[i].row_blocks * splits[i].panel_blocks;
  }
  pool.parallel_for(tasks, [&](int64_t task) {
    const auto begun = [task](const Split& each) { return each.first_task <= task; };
    const Split* own = std::partition_point(splits, splits + count, begun) - 1;
    const Product& product = products[own - splits];
    with_element_type(product.weight.element, [&](auto element) {
      run_task<decltype(element)>(product, *own, task - own->first_task);
    });
  });
}

PackedWeight matrix_of(const PackedWeight& stack, int64_t index) {
  constexpr int64_t kPaddedTo = tile_panels(1) * kLanes;
  const int64_t elements = ceil_div(stack.out_features, kPaddedTo) * kPaddedTo * stack.in_features;
  PackedWeight matrix = stack;
  with_element_type(stack.element, [&](auto element) {
    matrix.panels = static_cast<const decltype(element)*>(stack.panels) + index * elements;
  });
  return matrix;
}

}  // namespace npu
