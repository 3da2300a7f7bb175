// A block of a product with int8 or int4 weights, on AMX. It gives the same bits as IntegerProduct, which
// keeps the few rows that are bound by memory.
#pragma once

#include "integer_product.h"

namespace npu {

template <bool Int4>
class AmxIntegerProduct {
 public:
  static constexpr int kTileRows = 2 * isa::kAmxRows;
  static constexpr int64_t kStripsPerTask = 4;

  static int64_t block_rows(const PackedWeight& weight) {
    return rows_that_fit(InputShape(weight).row_bytes, kTileRows, 8 * kTileRows);
  }

  static int strip_panels(int64_t rows, int64_t panels_per_task) {
    return rows <= FewRows::kTileRows ? FewRows::strip_panels(rows, panels_per_task) : 2;
  }

  // Spare rows of the last tile hold anything.
  static int64_t input_bytes(const PackedWeight& weight, int64_t rows) {
    return round_up(rows, isa::kAmxRows) * InputShape(weight).row_bytes;
  }

  static void prepare(void* inputs, const Product& args, Range rows) {
    if (args.rows <= FewRows::kTileRows) return FewRows::prepare(inputs, args, rows);
    const int64_t height = height_of(rows);
    for (int64_t row = 0; row < rows.size(); ++row) {
      const Inputs tile(inputs, InputShape(args.weight), row - row % height, height);
      tile.fill_row(row % height, args.input(rows.begin + row), args.weight);
    }
  }

  static void run(const void* inputs, const Product& args, const Block& block) {
    if (args.rows <= FewRows::kTileRows) return FewRows::run(inputs, args, block);
    const PackedWeight& weight = args.weight;
    const IntegerPanel layout(weight);
    const InputShape shape(weight);
    const int64_t height = height_of(block.rows), pairs = ceil_div(block.rows.size(), kTileRows);
    const Tiles tiles(height, tile_depth(weight));
    const int64_t stride = round_up(ceil_div(layout.bytes, pairs * layout.groups), kCacheLine);
    for (int64_t index = block.strips.begin; index < block.strips.end; ++index) {
      const Strip strip(weight, layout, index, block.spacing);
      for (int64_t pair = 0; pair < pairs; ++pair) {
        const int64_t first = pair * kTileRows;
        const Range rows{block.rows.begin + first,
                         std::min(block.rows.begin + first + kTileRows, block.rows.end)};
        const int64_t second = rows.size() > height ? first + height : first;
        const Inputs x[] = {{inputs, shape, first, height}, {inputs, shape, second, height}};
        // The pairs of tiles share out the fetching of the next strip.
        const Prefetch ahead{layout.bytes + pair * layout.groups * stride, stride};
        block.fetch_outputs(rows, index);
        Vec sums[2][kTileRows];
        sum_rows(sums, x, rows.size(), strip, weight, ahead);
        for (int i = 0; i < 2; ++i) {
          for (int64_t row = 0; Int4 && weight.has_zero_points && row < rows.size(); row += kZeroPointRows) {
            with_tile_rows<kZeroPointRows>(std::min(kZeroPointRows, rows.size() - row), [&](auto count) {
              const Inputs& tile = x[row / isa::kAmxRows];
              add_zero_points<count>(sums[i] + row, tile, row % isa::kAmxRows, strip.panels[i],
                                     layout.groups);
            });
          }
          write_panel(args, block, rows, index, i, strip.panels[i].output_scales(), sums[i]);
        }
      }
    }
  }

 private:
  using Tiles = isa::Tiles;
  using Inputs = InputTile<isa::kAmxRowBytes>;
  using FewRows = IntegerProduct<Int4, 5>;
  using Totals = isa::Ints[2][kTileRows];  // [panel, row]
  static constexpr int64_t kZeroPointRows = isa::kAmxRows / 2;

  // Two panels, with their weights as int8.
  struct Strip {
    Strip(const PackedWeight& weight, const IntegerPanel& layout, int64_t index, int64_t spacing) {
      for (int i = 0; i < 2; ++i) {
        panels[i] = {weight, layout, index + i * spacing};
        weights[i] = Int4 ? unpacked(weight, i) : panels[i].weights();
      }
    }

    const uint8_t* unpacked(const PackedWeight& weight, int panel) const {
      struct Step {
        isa::Ints weights;
      };
      const int64_t count = weight.depth / isa::kDotDepth;
      const ByteTable table = unpacking_table(weight);
      Step* const steps = scratch<Step>(2 * count) + panel * count;
      for (int64_t step = 0; step < count; step += 2) {
        const auto packed = read_unaligned<isa::Ints>(panels[panel].weights() + step / 2 * kStepBytes);
        steps[step] = {unpack<0>(packed, table)};
        steps[step + 1] = {unpack<1>(packed, table)};
      }
      return reinterpret_cast<const uint8_t*>(steps);
    }

    PanelReader panels[2];
    const uint8_t* weights[2];
  };

  static int64_t height_of(Range rows) { return std::min<int64_t>(rows.size(), isa::kAmxRows); }

  // A tile never spans two groups.
  static int64_t tile_depth(const PackedWeight& weight) {
    return (weight.group_size | weight.depth) % isa::kAmxRowBytes ? kGroup : isa::kAmxRowBytes;
  }

  // The vector units scale one group's totals while the tiles find those of the next.
  static void sum_rows(Vec (&sums)[2][kTileRows], const Inputs (&x)[2], int64_t rows, const Strip& strip,
                       const PackedWeight& weight, Prefetch ahead) {
    const bool two_tiles = rows > isa::kAmxRows;
    const int64_t step = tile_depth(weight);
    Totals totals[2];
    for (Vec* panel : sums) std::fill_n(panel, rows, splat(0));
    int64_t group = 0;
    for (int64_t k = 0; k < weight.depth; ++group, ahead.offset += ahead.stride) {
      Tiles::clear_all_sums();
      for (const int64_t end = std::min(k + weight.group_size, weight.depth); k < end; k += step) {
        Tiles::load_inputs<0>(x[0].values(k));
        Tiles::load_weights<0>(strip.weights[0] + k * kLanes);
        Tiles::add_byte_products<0, 0>();
        Tiles::load_weights<1>(strip.weights[1] + k * kLanes);
        Tiles::add_byte_products<0, 1>();
        if (!two_tiles) continue;
        Tiles::load_inputs<1>(x[1].values(k));
        Tiles::add_byte_products<1, 0>();
        Tiles::add_byte_products<1, 1>();
      }
      for (int64_t byte = 0; byte < ahead.stride; byte += kCacheLine) {
        for (const PanelReader& panel : strip.panels) prefetch(panel.start(), ahead.offset + byte);
      }
      if (group > 0) add_totals(sums, totals[(group - 1) % 2], x, rows, strip, group - 1);
      Totals& latest = totals[group % 2];
      Tiles::store_sums<0, 0>(latest[0]);
      Tiles::store_sums<0, 1>(latest[1]);
      if (!two_tiles) continue;
      Tiles::store_sums<1, 0>(latest[0] + isa::kAmxRows);
      Tiles::store_sums<1, 1>(latest[1] + isa::kAmxRows);
    }
    add_totals(sums, totals[(group - 1) % 2], x, rows, strip, group - 1);
  }

  static NPU_INLINE void add_totals(Vec (&sums)[2][kTileRows], const Totals& totals, const Inputs (&x)[2],
                                    int64_t rows, const Strip& strip, int64_t group) {
    const Vec scales[] = {strip.panels[0].group_scales(group), strip.panels[1].group_scales(group)};
    for (int64_t row = 0; row < rows;) {
      const InputGroup* inputs = x[row / isa::kAmxRows].groups(group);
      for (const int64_t end = std::min(row + isa::kAmxRows, rows); row < end; ++row) {
        const InputGroup input = *inputs++;
        NPU_UNROLL
        for (int i = 0; i < 2; ++i) {
          isa::Floats& sum = sums[i][row].part[0];
          sum = add_group(sum, totals[i][row] + input.start, scales[i].part[0], input.scale);
        }
      }
    }
  }
};

}  // namespace npu
