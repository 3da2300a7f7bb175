// Products with packed weights, and embedding look-ups in the same packing.
//
// A few rows are bound by memory: each weight is read once, as several long sequential streams.
// Many rows are bound by arithmetic: a block of x stays in L2 while panels pass through L1.
#include "kernels.h"
#include "tile.h"

namespace npu {
namespace {

constexpr int64_t kStreamPrefetchBytes = 2048;
constexpr int64_t kBlockRows = 96;
constexpr int64_t kBlockDepth = 768;
constexpr int64_t kBlockPanels = 8;

struct Range {
  int64_t begin, end;
  int64_t size() const { return end - begin; }
};

Range part_of(int64_t total, int64_t parts, int64_t index) {
  return {even_split(total, parts, index), even_split(total, parts, index + 1)};
}

// Adds the `depth` part of the product to one tile of the output, whose panels are `spacing` apart.
template <int Rows, int Panels, class T>
__attribute__((noinline)) void multiply_tile(const Linear& args, int64_t first_row, int64_t first_panel,
                                             int64_t spacing, Range depth, Prefetch prefetch) {
  const int64_t width = args.weight.out_features;
  float* const out = args.out + first_row * width;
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
      sums[row][i] = depth.begin == 0 ? bias : load_up_to(out + row * width + column, width - column);
    }
  }
  const float* x = args.x + first_row * args.x_stride + depth.begin;
  accumulate(sums, x, args.x_stride, panels, depth.size(), prefetch);
  NPU_UNROLL
  for (int i = 0; i < Panels; ++i) {
    const int64_t column = std::min((first_panel + i * spacing) * kLanes, width);
    NPU_UNROLL
    for (int row = 0; row < Rows; ++row) {
      store_up_to(out + row * width + column, width - column, sums[row][i]);
    }
  }
}

template <int Rows, class T>
void multiply_few_rows(const Linear& args, ThreadPool& pool) {
  constexpr int kPanels = tile_panels(Rows);
  // A tile's panels lie far apart, so that the next task continues each of this task's streams.
  const int64_t tasks = ceil_div(args.weight.out_features, kLanes * kPanels);
  pool.parallel_for(tasks, [&](int64_t task) {
    multiply_tile<Rows, kPanels, T>(args, 0, task, tasks, {0, args.weight.in_features},
                                    {kStreamPrefetchBytes / kPanels, 2 * kLanes * sizeof(T)});
  });
}

template <class T>
void multiply_block(const Linear& args, Range rows, Range panels) {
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

template <class T>
void multiply(const Linear& args, ThreadPool& pool) {
  if (args.rows <= kMaxTileRows) {
    return with_tile_rows(args.rows, [&](auto rows) { multiply_few_rows<rows, T>(args, pool); });
  }
  constexpr int64_t kTasksPerThread = 8;
  const int64_t panels = ceil_div(args.weight.out_features, kLanes);
  const int64_t row_blocks = ceil_div(args.rows, kBlockRows);
  const int64_t panel_blocks = std::clamp(ceil_div(pool.threads() * kTasksPerThread, row_blocks),
                                          ceil_div(panels, kBlockPanels), panels);
  pool.parallel_for(row_blocks * panel_blocks, [&](int64_t task) {
    multiply_block<T>(args, part_of(args.rows, row_blocks, task / panel_blocks),
                      part_of(panels, panel_blocks, task % panel_blocks));
  });
}

float read_lane(const float* row, int lane) { return row[lane]; }
float read_lane(const Half* row, int lane) { return isa::to_float(row[lane]); }
float read_lane(const BFloat16* row, int lane) {
  return bit_cast<float>(uint32_t{row[lane % 8 * 2 + lane / 8].bits} << 16);
}

template <class Body>
void with_weight_type(const PackedWeight& weight, Body body) {
  switch (weight.element) {
    case Element::kFloat:
      return body(float{});
    case Element::kHalf:
      return body(Half{});
    case Element::kBFloat16:
      return body(BFloat16{});
  }
}

}  // namespace

Error run(const Linear& args, ThreadPool& pool) {
  with_weight_type(args.weight, [&](auto element) { multiply<decltype(element)>(args, pool); });
  return nullptr;
}

Error run(const Embed& args, ThreadPool& pool) {
  if (!all_within(args.token_ids, args.rows, 0, args.weight.out_features)) {
    return "embed: a token id is outside the vocabulary";
  }
  const int64_t width = args.weight.in_features;
  with_weight_type(args.weight, [&](auto element) {
    const auto* panels = static_cast<const decltype(element)*>(args.weight.panels);
    for_each_row(pool, args.rows, width, [&](int64_t row) {
      const int32_t token = args.token_ids[row];
      const auto* panel = panels + token / kLanes * width * kLanes;
      for (int64_t k = 0; k < width; ++k) {
        args.out[row * width + k] = read_lane(panel + k * kLanes, token % kLanes);
      }
    });
  });
  return nullptr;
}

}  // namespace npu
