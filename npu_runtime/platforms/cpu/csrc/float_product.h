// A block of a product with floating-point weights.
//
// A few rows are bound by memory: each weight is read once, as several long sequential streams.
// Many rows are bound by arithmetic: their inputs stay in L2 while the strips pass by.
#pragma once

#include "product.h"
#include "tile.h"

namespace npu {

template <class T, class Input = float>
class FloatProduct {
 public:
  static constexpr int64_t kBlockRows = 96;
  static constexpr int kTileRows = kParts == 1 ? 12 : 6;

  // A tile's groups are laid out [run, row of the tile], so it reads them in order whatever the stride of x.
  struct InputGroup {
    Input values[kGroup];
  };

  static int strip_panels(int64_t rows, int64_t /*panels_per_task*/) {
    return tile_panels(std::min<int64_t>(rows, kTileRows));
  }

  static void prepare(InputGroup* inputs, const Product& args, Range rows) {
    const int64_t width = args.weight.in_features, groups = ceil_div(width, kGroup);
    const int64_t tiles = ceil_div(rows.size(), kTileRows);
    for (int64_t tile = 0; tile < tiles; ++tile) {
      const Range part = part_of(rows.size(), tiles, tile);
      for (int64_t row = 0; row < part.size(); ++row) {
        const float* const x = args.input(rows.begin + part.begin + row);
        Input* const runs = reinterpret_cast<Input*>(inputs + part.begin * groups) + row * kRun;
        for (int64_t k = 0; k < width; k += kGroup) {
          const int64_t middle = std::min(k + kLanes, width);
          Input group[kGroup];
          store_group(group, load_up_to(x + k, width - k), load_up_to(x + middle, width - middle));
          NPU_UNROLL
          for (int i = 0; i < kGroup; i += kRun) {
            std::memcpy(runs + (k + i) * part.size(), group + i, kRun * sizeof(Input));
          }
        }
      }
    }
  }

  static void run(const InputGroup* inputs, const Product& args, const Block& block) {
    if (args.rows > kTileRows) return run_tiles(inputs, args, block);
    const int64_t distance = kStreamPrefetchBytes * (block.panels == 1 ? 2 : 1);
    const Range depth{0, ceil_div(args.weight.in_features, kGroup)};
    for (int64_t strip = block.strips.begin; strip < block.strips.end; ++strip) {
      run_tile(args, block, {inputs, block.rows, strip, depth}, {distance, 2 * kRowBytes});
    }
  }

 private:
  static constexpr int kRun = 16 / sizeof(Input), kMostPanels = tile_panels(1);
  static constexpr int64_t kSliceGroups = 24;
  static constexpr int64_t kRowBytes = kLanes * sizeof(T), kGroupBytes = kGroup * kRowBytes;
  static constexpr int64_t kStreamPrefetchBytes = 1024;

  struct Tile {
    const InputGroup* inputs;
    Range rows;
    int64_t strip;
    Range groups;
  };

  // A panel's weights, and the rows of 16 floats that its sums start from and end in.
  struct Panel {
    const T* weights;
    const float* from;
    float* to;
    int64_t from_stride, to_stride;
  };

  static void run_tiles(const InputGroup* inputs, const Product& args, const Block& block) {
    const int64_t groups = ceil_div(args.weight.in_features, kGroup), slices = ceil_div(groups, kSliceGroups);
    const int64_t tiles = ceil_div(block.rows.size(), kTileRows);
    const int64_t stride = ceil_div(2 * kRowBytes, tiles);
    Range parts[kBlockRows / kTileRows];
    for (int64_t tile = 0; tile < tiles; ++tile) parts[tile] = part_of(block.rows.size(), tiles, tile);
    for (int64_t slice = 0; slice < slices; ++slice) {
      const Range depth = part_of(groups, slices, slice);
      for (int64_t strip = block.strips.begin; strip < block.strips.end; ++strip) {
        // The tiles share out the fetching of the weights that come next.
        int64_t to_next = groups;
        if (strip + 1 == block.strips.end) {
          to_next =
              slice + 1 < slices ? depth.size() - (block.strips.size() - 1) * groups : groups - depth.begin;
        }
        for (int64_t tile = 0; tile < tiles; ++tile) {
          const Range rows{block.rows.begin + parts[tile].begin, block.rows.begin + parts[tile].end};
          run_tile(args, block, {inputs + parts[tile].begin * groups, rows, strip, depth},
                   {to_next * kGroupBytes + tile * stride * depth.size() * kGroup / 2, stride});
        }
      }
    }
  }

  // Adds the tile's groups to its part of the output. Columns past the output's edge go to spare memory.
  static void run_tile(const Product& args, const Block& block, const Tile& tile, Prefetch ahead) {
    const int64_t width = args.weight.out_features, groups = ceil_div(args.weight.in_features, kGroup);
    const int64_t rows = tile.rows.size(), count = block.panels;
    const bool starts = tile.groups.begin == 0;
    float* const out = args.out + tile.rows.begin * args.out_stride;
    float biases[kMostPanels][kLanes], spare[kMostPanels][kTileRows * kLanes];
    Panel panels[kMostPanels] = {};
    for (int i = 0; i < count; ++i) {
      const int64_t panel = tile.strip + i * block.spacing, column = std::min(panel * kLanes, width);
      const T* weights =
          static_cast<const T*>(args.weight.panels) + (panel * groups + tile.groups.begin) * kGroup * kLanes;
      const bool ragged = width - column < kLanes;
      float* const to = ragged ? spare[i] : out + column;
      const int64_t stride = ragged ? kLanes : args.out_stride;
      panels[i] = {weights, starts ? biases[i] : to, to, starts ? 0 : stride, stride};
      for (int64_t row = 0; row < rows; ++row) prefetch(to + row * stride, 0);
      store(biases[i], args.bias ? load_up_to(args.bias + column, width - column) : splat(0));
      for (int64_t row = 0; ragged && !starts && row < rows; ++row) {
        store(to + row * kLanes, load_up_to(out + row * args.out_stride + column, width - column));
      }
    }
    const InputGroup* const inputs = tile.inputs + tile.groups.begin * rows;
    with_tile_rows<kTileRows>(rows, [&](auto known) {
      // A block of many rows has tiles of half the most rows or more.
      constexpr int kFewest = tile_panels(2 * known >= kTileRows ? kTileRows : known);
      if (count == kFewest) return add_groups<known, kFewest>(panels, inputs, tile.groups.size(), ahead);
      add_groups<known, tile_panels(known)>(panels, inputs, tile.groups.size(), ahead);
    });
    for (int i = 0; i < count; ++i) {
      const int64_t column = std::min((tile.strip + i * block.spacing) * kLanes, width);
      for (int64_t row = 0; panels[i].to == spare[i] && row < rows; ++row) {
        copy_lanes(out + row * args.out_stride + column, spare[i] + row * kLanes, width - column);
      }
    }
  }

  template <int Rows, int Panels>
  __attribute__((noinline)) static void add_groups(const Panel* panels, const InputGroup* inputs,
                                                   int64_t groups, Prefetch ahead) {
    const T* weights[Panels];
    Vec sums[Rows][Panels];
    NPU_UNROLL
    for (int i = 0; i < Panels; ++i) {
      weights[i] = panels[i].weights;
      NPU_UNROLL
      for (int row = 0; row < Rows; ++row) sums[row][i] = load(panels[i].from + row * panels[i].from_stride);
    }
    const auto* x = reinterpret_cast<const Input*>(inputs);
#pragma GCC unroll 1
    for (int64_t k = 0; k < groups * kGroup; k += kRun, x += Rows * kRun) {
      NPU_UNROLL
      for (int pair = 0; pair < kRun; pair += 2) accumulate_pair(sums, x, kRun, weights, pair, ahead);
      ahead.offset -= kRun * kRowBytes;
      NPU_UNROLL
      for (const T*& panel : weights) panel += kRun * kLanes;
    }
    NPU_UNROLL
    for (int i = 0; i < Panels; ++i) {
      const Panel panel = panels[i];
      NPU_UNROLL
      for (int row = 0; row < Rows; ++row) store(panel.to + row * panel.to_stride, sums[row][i]);
    }
  }
};

}  // namespace npu
