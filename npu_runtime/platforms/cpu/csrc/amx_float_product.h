// A block of a product of bfloat16 inputs and weights, on AMX. A lone row takes a tile too, so that it sums
// in the same order as any other.
#pragma once

#include "product.h"
#include "tile.h"

namespace npu {

class AmxFloatProduct {
 public:
  static constexpr int kTileRows = 2 * isa::kAmxRows;

  // AMX is so fast that weights must serve hundreds of rows each time that they come from memory.
  static int64_t block_rows(const PackedWeight&) { return 8 * kTileRows; }
  static constexpr int64_t kStripsPerTask = 8;

  static int strip_panels(int64_t rows, int64_t panels_per_task) {
    return rows <= isa::kAmxRows && panels_per_task >= 4 ? 4 : 2;
  }

  // Inputs are laid out [tile of 16 rows, group, row]. Spare rows of the last tile hold anything.
  static int64_t input_bytes(const PackedWeight& weight, int64_t rows) {
    return round_up(rows, isa::kAmxRows) * groups_of(weight) * isa::kAmxRowBytes;
  }

  static void prepare(void* inputs, const Product& args, Range rows) {
    const int64_t width = args.weight.in_features, groups = groups_of(args.weight);
    const int64_t height = height_of(rows);
    for (int64_t row = 0; row < rows.size(); ++row) {
      const float* const x = args.input(rows.begin + row);
      Group* to = static_cast<Group*>(inputs) + row / height * groups * height + row % height;
      for (int64_t k = 0; k < width; k += kGroup, to += height) {
        const int64_t middle = std::min(k + kLanes, width);
        store_group(*to, load_up_to(x + k, width - k), load_up_to(x + middle, width - middle));
      }
    }
  }

  static void run(const void* inputs, const Product& args, const Block& block) {
    const isa::Tiles tiles(height_of(block.rows));
    if (block.panels == 4) return run_one_tile(static_cast<const Group*>(inputs), args, block);
    const int64_t groups = groups_of(args.weight), pairs = ceil_div(block.rows.size(), kTileRows);
    const int64_t slices = pairs == 1 ? 1 : ceil_div(groups, kSliceGroups);
    const int64_t stride = round_up(ceil_div(kTileBytes, pairs), kCacheLine);
    Sums* const kept = scratch<Sums>(slices == 1 ? 1 : block.strips.size() * pairs);
    for (int64_t slice = 0; slice < slices; ++slice) {
      const Range depth = part_of(groups, slices, slice);
      for (int64_t strip = block.strips.begin; strip < block.strips.end; ++strip) {
        const int64_t to_next = groups_to_next_weights(block, strip, depth, groups);
        for (int64_t pair = 0; pair < pairs; ++pair) {
          const int64_t first_row = block.rows.begin + pair * kTileRows;
          const Range rows{first_row, std::min(first_row + kTileRows, block.rows.end)};
          Sums& sums = kept[slices == 1 ? 0 : (strip - block.strips.begin) * pairs + pair];
          // The pairs of tiles share out the fetching of the next weights. A single pair fetches just ahead.
          const int64_t offset = (depth.begin + to_next) * kTileBytes + pair * depth.size() * stride;
          const Prefetch ahead{pairs == 1 ? kStreamPrefetchBytes : offset, stride};
          if (depth.end == groups) block.fetch_outputs(rows, strip);
          slice == 0 ? Tiles::clear_all_sums() : load_sums(sums);
          const Operands operands{static_cast<const Group*>(inputs) + pair * kTileRows * groups,
                                  height_of(block.rows), weights_of(args, strip),
                                  block.spacing * groups * kTileBytes};
          add_two_panels(operands, rows.size() > isa::kAmxRows, groups, depth, ahead);
          store_sums(sums);
          if (depth.end == groups) write_strip(args, block, rows, strip, sums);
        }
      }
    }
  }

 private:
  using Group = BFloat16[kGroup];
  using Tiles = isa::Tiles;
  static constexpr int64_t kTileBytes = isa::kAmxRows * isa::kAmxRowBytes, kTileSums = isa::kAmxRows * kLanes;
  static constexpr int64_t kStreamPrefetchBytes = 2 * kTileBytes;
  // A block's inputs for this many groups stay in L2 while the strips pass by.
  static constexpr int64_t kSliceGroups = 48;

  // [panel, row, 16], for two panels and 32 rows, or for four panels and 16 rows.
  struct alignas(kCacheLine) Sums {
    float tiles[4][kTileSums];
  };

  struct Operands {
    const Group* x;
    int64_t height;  // of a tile of x
    const char* weights;
    int64_t spacing;  // the bytes from one panel to the next
  };

  static const char* weights_of(const Product& args, int64_t strip) {
    return static_cast<const char*>(args.weight.panels) + strip * groups_of(args.weight) * kTileBytes;
  }

  static int64_t groups_of(const PackedWeight& weight) { return ceil_div(weight.in_features, kGroup); }
  static int64_t height_of(Range rows) { return std::min<int64_t>(rows.size(), isa::kAmxRows); }

  static void add_two_panels(const Operands& operands, bool two_tiles, int64_t groups, Range depth,
                             Prefetch ahead) {
    const auto [x, height, weights, spacing] = operands;
    for (int64_t group = depth.begin; group < depth.end; ++group, ahead.offset += ahead.stride) {
      Tiles::load_inputs<0>(x + group * height);
      Tiles::load_weights<0>(weights + group * kTileBytes);
      Tiles::add_bfloat16_products<0, 0>();
      Tiles::load_weights<1>(weights + spacing + group * kTileBytes);
      Tiles::add_bfloat16_products<0, 1>();
      if (two_tiles) {
        Tiles::load_inputs<1>(x + (groups + group) * height);
        Tiles::add_bfloat16_products<1, 0>();
        Tiles::add_bfloat16_products<1, 1>();
      }
      for (int64_t byte = 0; byte < ahead.stride; byte += kCacheLine) {
        prefetch(weights, ahead.offset + byte);
        prefetch(weights, ahead.offset + spacing + byte);
      }
    }
  }

  static void run_one_tile(const Group* x, const Product& args, const Block& block) {
    const int64_t groups = groups_of(args.weight);
    for (int64_t strip = block.strips.begin; strip < block.strips.end; ++strip) {
      block.fetch_outputs(block.rows, strip);
      Tiles::clear_all_sums();
      add_four_panels({x, block.rows.size(), weights_of(args, strip), block.spacing * groups * kTileBytes},
                      groups);
      Sums sums;
      store_sums(sums);
      write_strip(args, block, block.rows, strip, sums);
    }
  }

  // One tile of rows is bound by memory, so both tiles of inputs hold it, and four panels stream past.
  static void add_four_panels(const Operands& operands, int64_t groups) {
    auto [x, height, weights, spacing] = operands;
    for (int64_t group = 0; group < groups; ++group, weights += kTileBytes) {
      for (int64_t byte = 0; byte < kTileBytes; byte += kCacheLine) {
        NPU_UNROLL
        for (int panel = 0; panel < 4; ++panel)
          prefetch(weights, panel * spacing + kStreamPrefetchBytes + byte);
      }
      Tiles::load_inputs<0>(x + group * height);
      Tiles::load_inputs<1>(x + group * height);
      add_panel<0, 0>(weights);
      add_panel<0, 1>(weights + 2 * spacing);
      add_panel<1, 0>(weights + spacing);
      add_panel<1, 1>(weights + 3 * spacing);
    }
  }

  template <int Row, int Panel>
  static void add_panel(const char* weights) {
    Tiles::load_weights<Panel>(weights);
    Tiles::add_bfloat16_products<Row, Panel>();
  }

  static void load_sums(const Sums& sums) {
    Tiles::load_sums<0, 0>(sums.tiles[0]);
    Tiles::load_sums<1, 0>(sums.tiles[1]);
    Tiles::load_sums<0, 1>(sums.tiles[2]);
    Tiles::load_sums<1, 1>(sums.tiles[3]);
  }

  static void store_sums(Sums& sums) {
    Tiles::store_sums<0, 0>(sums.tiles[0]);
    Tiles::store_sums<1, 0>(sums.tiles[1]);
    Tiles::store_sums<0, 1>(sums.tiles[2]);
    Tiles::store_sums<1, 1>(sums.tiles[3]);
  }

  static void write_strip(const Product& args, const Block& block, Range rows, int64_t strip,
                          const Sums& sums) {
    for (int64_t index = 0; index < block.panels; ++index) {
      const int64_t column = block.panel(strip, index) * kLanes, count = args.weight.out_features - column;
      if (count <= 0) return;
      const Vec bias = args.bias ? load_up_to(args.bias + column, count) : splat(0);
      const float* from = reinterpret_cast<const float*>(&sums) + index * 4 / block.panels * kTileSums;
      float* to = block.output(rows.begin, strip, index);
      for (int64_t row = 0; row < rows.size(); ++row, from += kLanes, to += block.out.row_stride) {
        store_up_to(to, count, load(from) + bias);
      }
    }
  }
};

}  // namespace npu
