// A block of a product with floating-point weights.
//
// A few rows are bound by memory: each weight is read once, as several long sequential streams.
// Many rows are bound by arithmetic: their inputs stay in L2 while the strips pass by.
// Compact panels are expanded by the first tile that reads them, and give the same bits as plain ones.
#pragma once

#include "compact_panel.h"
#include "product.h"
#include "tile.h"

namespace npu {

template <class T, class Input = float>
class FloatProduct {
 public:
  static constexpr int64_t kBlockRows = 96, kStripsPerTask = 4;
  static constexpr int kTileRows = kParts == 1 ? 12 : 6;

  // A tile's groups are laid out [run, row of the tile], so it reads them in order whatever the stride of x.
  struct InputGroup {
    Input values[kGroup];
  };

  static int64_t block_rows(const PackedWeight&) { return kBlockRows; }

  static int64_t input_bytes(const PackedWeight& weight, int64_t rows) {
    return rows * ceil_div(weight.in_features, kGroup) * sizeof(InputGroup);
  }

  static int strip_panels(int64_t rows, int64_t /*panels_per_task*/) {
    return tile_panels(std::min<int64_t>(rows, kTileRows));
  }

  static void prepare(void* memory, const Product& args, Range rows) {
    auto* const inputs = static_cast<InputGroup*>(memory);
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

  static void run(const void* memory, const Product& args, const Block& block) {
    const auto* const inputs = static_cast<const InputGroup*>(memory);
    const Stored stored = stored_of(args.weight);
    if (args.rows > kTileRows) return run_tiles(inputs, args, block, stored);
    const int64_t distance = kStreamPrefetchBytes * (block.panels == 1 ? 2 : 1);
    const Range depth{0, ceil_div(args.weight.in_features, kGroup)};
    alignas(kCacheLine) T runs[kMostPanels * 2 * CompactPanel::kRunWeights];
    const Expansion expansion{runs, 2 * CompactPanel::kRunWeights, false};
    for (int64_t strip = block.strips.begin; strip < block.strips.end; ++strip) {
      const Tile tile{inputs, block.rows, strip, depth, stored, expansion, true};
      run_tile(args, block, tile, {distance, stored.group_bytes / kPairsInGroup});
    }
  }

 private:
  static constexpr int kRun = 16 / sizeof(Input), kMostPanels = tile_panels(1);
  static constexpr int64_t kSliceGroups = 24, kPairsInGroup = kGroup / 2;
  static constexpr int64_t kStreamPrefetchBytes = NPU_FLOAT_PREFETCH_BYTES;
  static constexpr bool kMayBeCompact = kCompactsWeights && std::is_same_v<T, BFloat16>;

  // How the panels lie in memory.
  struct Stored {
    int64_t panel_bytes, groups_at, group_bytes;
  };

  // Where compact panels are expanded to. Unless the runs are kept for other tiles, they take turns in two
  // places.
  struct Expansion {
    T* start;
    int64_t panel_stride;
    bool keeps_runs;
  };

  struct Tile {
    const InputGroup* inputs;
    Range rows;
    int64_t strip;
    Range groups;
    Stored stored;
    Expansion expansion;
    bool is_first;  // of the tiles that share these weights
  };

  // A panel's weights, and the rows of 16 floats that its sums start from and end in.
  struct Panel {
    const T* weights;
    const float* from;
    float* to;
    int64_t from_stride, to_stride;
  };

  // The tile's first group in its first stored panel, and the bytes from there to that of the next panel.
  struct Source {
    const uint8_t* start;
    int64_t spacing;
  };

  static Stored stored_of(const PackedWeight& weight) {
    if (!weight.raw_highs) {
      constexpr int64_t kGroupBytes = kGroup * kLanes * sizeof(T);
      return {weight.depth / kGroup * kGroupBytes, 0, kGroupBytes};
    }
    const CompactPanel layout(weight.depth);
    return {layout.bytes, layout.runs_at, kGroup / layout.kRunDepth * layout.kRunBytes};
  }

  static void run_tiles(const InputGroup* inputs, const Product& args, const Block& block, Stored stored) {
    const int64_t groups = ceil_div(args.weight.in_features, kGroup), slices = ceil_div(groups, kSliceGroups);
    const int64_t tiles = ceil_div(block.rows.size(), kTileRows);
    const int64_t stride = ceil_div(stored.panel_bytes, groups * kPairsInGroup * tiles);
    constexpr int64_t kSliceWeights = kSliceGroups * kGroup * kLanes;
    struct Expanded {
      T weight;
    };
    const Expansion expansion{&scratch<Expanded>(kMayBeCompact * kMostPanels * kSliceWeights)->weight,
                              kSliceWeights, true};
    Range parts[kBlockRows / kTileRows];
    for (int64_t tile = 0; tile < tiles; ++tile) parts[tile] = part_of(block.rows.size(), tiles, tile);
    for (int64_t slice = 0; slice < slices; ++slice) {
      const Range depth = part_of(groups, slices, slice);
      for (int64_t strip = block.strips.begin; strip < block.strips.end; ++strip) {
        // The tiles share out the fetching of the weights that come next.
        const int64_t to_next = groups_to_next_weights(block, strip, depth, groups);
        for (int64_t index = 0; index < tiles; ++index) {
          const Range part = parts[index], rows{block.rows.begin + part.begin, block.rows.begin + part.end};
          const Tile tile{inputs + part.begin * groups, rows, strip, depth, stored, expansion, index == 0};
          const int64_t fetched = index * stride * depth.size() * kPairsInGroup;
          run_tile(args, block, tile, {to_next * stored.group_bytes + fetched, stride});
        }
      }
    }
  }

  // Adds the tile's groups to its part of the output. Columns past the output's edge go to spare memory.
  static void run_tile(const Product& args, const Block& block, const Tile& tile, Prefetch ahead) {
    const int64_t width = args.weight.out_features;
    const Stored stored = tile.stored;
    const auto* const first_panel =
        static_cast<const uint8_t*>(args.weight.panels) + tile.strip * stored.panel_bytes;
    const Source source{first_panel + stored.groups_at + tile.groups.begin * stored.group_bytes,
                        block.spacing * stored.panel_bytes};
    const bool is_compact = args.weight.raw_highs;
    const int64_t rows = tile.rows.size(), count = block.panels;
    const bool starts = tile.groups.begin == 0;
    float biases[kMostPanels][kLanes], spare[kMostPanels][kTileRows * kLanes];
    Panel panels[kMostPanels] = {};
    for (int i = 0; i < count; ++i) {
      const int64_t panel = block.panel(tile.strip, i), column = std::min(panel * kLanes, width);
      const T* const weights = is_compact ? tile.expansion.start + i * tile.expansion.panel_stride
                                          : reinterpret_cast<const T*>(source.start + i * source.spacing);
      const bool ragged = width - column < kLanes;
      float* const to = ragged ? spare[i] : block.output(tile.rows.begin, tile.strip, i);
      const int64_t stride = ragged ? kLanes : block.out.row_stride;
      panels[i] = {weights, starts ? biases[i] : to, to, starts ? 0 : stride, stride};
      for (int64_t row = 0; row < rows; ++row) prefetch(to + row * stride, 0);
      store(biases[i], args.bias ? load_up_to(args.bias + column, width - column) : splat(0));
      for (int64_t row = 0; ragged && !starts && row < rows; ++row) {
        store(to + row * kLanes,
              load_up_to(block.output(tile.rows.begin + row, tile.strip, i), width - column));
      }
    }
    const InputGroup* const inputs = tile.inputs + tile.groups.begin * rows;
    with_tile_rows<kTileRows>(rows, [&](auto known) {
      // A block of many rows has tiles of half the most rows or more.
      constexpr int kFewest = tile_panels(2 * known >= kTileRows ? kTileRows : known);
      const auto run_with = [&](auto panel_count) {
        if constexpr (kMayBeCompact) {
          if (is_compact && tile.is_first) {
            const int64_t first_run = tile.groups.begin * kGroup / CompactPanel::kRunDepth;
            const CompactReader<panel_count> reader(args.weight, first_panel, source.spacing, first_run);
            return add_groups<known, panel_count>(panels, inputs, tile, source, ahead, reader);
          }
        }
        add_groups<known, panel_count>(panels, inputs, tile, source, ahead, nullptr);
      };
      if (count == kFewest) return run_with(std::integral_constant<int, kFewest>());
      run_with(std::integral_constant<int, tile_panels(known)>());
    });
    for (int i = 0; i < count; ++i) {
      const int64_t column = std::min(block.panel(tile.strip, i) * kLanes, width);
      for (int64_t row = 0; panels[i].to == spare[i] && row < rows; ++row) {
        copy_lanes(block.output(tile.rows.begin + row, tile.strip, i), spare[i] + row * kLanes,
                   width - column);
      }
    }
  }

  // `reader` is a CompactReader that must first expand the weights, or null.
  template <int Rows, int Panels, class Reader>
  NPU_NOINLINE static void add_groups(const Panel* panels, const InputGroup* inputs, const Tile& tile,
                                      Source source, Prefetch ahead, [[maybe_unused]] Reader reader) {
    constexpr bool kExpands = !std::is_null_pointer_v<Reader>;
    constexpr int kDepth = kExpands ? CompactPanel::kRunDepth : kRun;
    const int64_t depth = tile.groups.size() * kGroup;
    const bool takes_turns = kExpands && !tile.expansion.keeps_runs;
    int64_t advance = kDepth * kLanes;
    const T* weights[Panels];
    Vec sums[Rows][Panels];
    NPU_UNROLL
    for (int i = 0; i < Panels; ++i) {
      weights[i] = panels[i].weights;
      NPU_UNROLL
      for (int row = 0; row < Rows; ++row) sums[row][i] = load(panels[i].from + row * panels[i].from_stride);
    }
    const auto* x = reinterpret_cast<const Input*>(inputs);
    if constexpr (kExpands) reader.expand(const_cast<T* const(&)[Panels]>(weights), 0);
#pragma GCC unroll 1
    for (int64_t k = 0; k < depth; k += kDepth, x += Rows * kDepth) {
      if constexpr (kExpands) {
        // One run ahead, so that the products never wait for their weights.
        if (k + kDepth < depth) reader.expand(const_cast<T* const(&)[Panels]>(weights), advance);
        // The sums fill the registers, so the weights must be read back from the cache.
        asm volatile("" : : : "memory");
      }
      NPU_UNROLL
      for (int pair = 0; pair < kDepth; pair += 2) {
        NPU_UNROLL
        for (int i = 0; i < Panels; ++i) prefetch(source.start, i * source.spacing + ahead.offset);
        ahead.offset += ahead.stride;
        add_pair(sums, x + pair / kRun * (Rows - 1) * kRun, kRun, weights, pair);
      }
      NPU_UNROLL
      for (const T*& panel : weights) panel += advance;
      if (takes_turns) advance = -advance;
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
