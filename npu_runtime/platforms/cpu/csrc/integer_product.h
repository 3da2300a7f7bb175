// A block of a product with int8 or int4 weights.
//
// A tile of rows and panels finds a group's integer totals in registers, and then adds them, scaled, to its
// float sums. The groups add up in order, so the tile's shape changes the speed and never the result.
#pragma once

#include "integer_inputs.h"
#include "tile.h"

namespace npu {

// `MostRows` is the most rows in a tile. AmxIntegerProduct lowers it, since AMX takes all larger products.
template <bool Int4, int MostRows = kParts == 1 ? 6 : isa::kRegisters / 2 / kParts>
class IntegerProduct {
 public:
  static constexpr int kTileRows = MostRows;
  static constexpr int64_t kStripsPerTask = 4;

  static int64_t block_rows(const PackedWeight& weight) {
    return rows_that_fit(InputShape(weight).row_bytes, kTileRows, kMostBlockRows);
  }

  static int strip_panels(int64_t rows, int64_t /*panels_per_task*/) {
    return panels_for(std::min<int64_t>(rows, kTileRows));
  }

  static int64_t input_bytes(const PackedWeight& weight, int64_t rows) {
    return rows * InputShape(weight).row_bytes;
  }

  static void prepare(void* inputs, const Product& args, Range rows) {
    const int64_t tiles = ceil_div(rows.size(), kTileRows);
    for (int64_t index = 0; index < tiles; ++index) {
      const Range part = part_of(rows.size(), tiles, index);
      const Inputs tile(inputs, InputShape(args.weight), part.begin, part.size());
      for (int64_t row = 0; row < part.size(); ++row) {
        tile.fill_row(row, args.input(rows.begin + part.begin + row), args.weight);
      }
    }
  }

  static void run(const void* inputs, const Product& args, const Block& block) {
    const IntegerPanel layout(args.weight);
    const int64_t tiles = ceil_div(block.rows.size(), kTileRows);
    const int64_t fetches = (layout.bytes - layout.weights_at) / kCacheLine + layout.groups;
    const int64_t stride = ceil_div(layout.bytes, tiles * fetches);
    const int64_t distance = kPrefetchBytes / std::max<int64_t>(block.panels, 2);
    const InputShape shape(args.weight);
    Range parts[kMostBlockRows / kTileRows];
    for (int64_t index = 0; index < tiles; ++index) parts[index] = part_of(block.rows.size(), tiles, index);
    for (int64_t strip = block.strips.begin; strip < block.strips.end; ++strip) {
      PanelReader panels[kMostPanels];
      for (int i = 0; i < block.panels; ++i) panels[i] = {args.weight, layout, block.panel(strip, i)};
      for (int64_t index = 0; index < tiles; ++index) {
        const Range part = parts[index], rows{block.rows.begin + part.begin, block.rows.begin + part.end};
        const Inputs tile(inputs, shape, part.begin, part.size());
        block.fetch_outputs(rows, strip);
        // The tiles share out the fetching of the next strip. A single tile fetches just ahead of itself.
        const int64_t offset =
            tiles == 1 ? layout.weights_at + distance : layout.bytes + index * stride * fetches;
        Vec sums[kTileRows * kMostPanels];
        with_tile_rows<kTileRows>(part.size(), [&](auto count) {
          // A block of many rows has tiles of half the most rows or more.
          constexpr int kFewest = panels_for(2 * count >= kTileRows ? kTileRows : count);
          if (kParts == 1 && count > 4 && tiles > 1) {
            // With two panels at a time, the float sums stay in registers beside the totals.
            for (int i = 0; i < block.panels; i += 2) {
              sum_tile<count, 2>(sums + i * count, tile, panels + i, args.weight, {offset, stride});
            }
          } else if (block.panels == kFewest) {
            sum_tile<count, kFewest>(sums, tile, panels, args.weight, {offset, stride});
          } else {
            sum_tile<count, panels_for(count)>(sums, tile, panels, args.weight, {offset, stride});
          }
          for (int i = 0; Int4 && args.weight.has_zero_points && i < block.panels; ++i) {
            add_zero_points<count>(sums + i * count, tile, 0, panels[i], layout.groups);
          }
        });
        for (int i = 0; i < block.panels; ++i) {
          write_panel(args, block, rows, strip, i, panels[i].output_scales(), sums + i * rows.size());
        }
      }
    }
  }

 private:
  static constexpr int kMostPanels = 4, kMostBlockRows = 132;
  static constexpr int64_t kPrefetchBytes = NPU_INTEGER_PREFETCH_BYTES;  // of all streams together
  // The loop takes two steps at a time, since that is what a byte of int4 holds.
  static constexpr int kPairColumns = 2 * isa::kDotDepth, kPairBytes = kStepBytes * (Int4 ? 1 : 2);
  using Inputs = InputTile<kPairColumns>;
  // An instruction that takes eight columns also takes two rows.
  static constexpr int kRowsAtOnce = isa::kDotDepth / 4;

  // Few rows take several panels at once, to keep enough independent sums and streams in flight.
  static constexpr int panels_for(int rows) {
    if (kParts == 1) return rows == 1 ? NPU_LONE_ROW_STREAMS : kMostPanels;
    return rows <= 2 ? kTileRows / 2 : 1;
  }

  // `out` is [Panels, Rows]. By value, `tile` would be copied with a load that spans two stores. Such a load
  // waits for all earlier stores, and so for the outputs of the tile before.
  template <int Rows, int Panels>
  NPU_NOINLINE static void sum_tile(Vec* __restrict out, const Inputs& tile, const PanelReader* panels,
                                    const PackedWeight& weight, Prefetch ahead) {
    constexpr int kRuns = ceil_div(Rows, kRowsAtOnce);
    const int64_t depth = weight.depth, group_size = weight.group_size;
    const int64_t spacing = Panels > 1 ? panels[1].start() - panels[0].start() : 0;
    const uint8_t *const start = panels[0].start(), *weights = panels[0].weights();
    const auto fetch = [&]() __attribute__((always_inline)) {
      NPU_UNROLL
      for (int i = 0; i < Panels; ++i) prefetch(start, ahead.offset + i * spacing);
      ahead.offset += ahead.stride;
    };
    const ByteTable table = unpacking_table(weight);
    const int8_t *const first_x = tile.values(0), *x = first_x;
    // Whether the sums fit in registers beside the totals, the weights and an input.
    constexpr bool kHolds = kParts == 1 && Rows * Panels <= 12;
    Vec held[Rows * Panels];
    Vec* const sums = kHolds ? held : out;
    NPU_UNROLL
    for (int i = 0; i < Panels; ++i) {
      NPU_UNROLL
      for (int row = 0; row < Rows; ++row) sums[i * Rows + row] = splat(0);
    }
    for (int64_t k = 0, group = 0; k < depth; ++group) {
      const InputGroup* const inputs = tile.groups(group);
      isa::Ints totals[kRuns][Panels][kStepRegisters];
      NPU_UNROLL
      for (int i = 0; i < Panels; ++i) {
        NPU_UNROLL
        for (int j = 0; j < kRuns * kStepRegisters; ++j) {
          const int run = j / kStepRegisters;
          totals[run][i][j % kStepRegisters] = isa::Ints{} + (isa::kWeightOffset ? inputs[run].start : 0);
        }
      }
      fetch();
      k = std::min(k + group_size, depth);
#pragma GCC unroll 1
      do {
        NPU_UNROLL
        for (int byte = 0; byte < kPairBytes; byte += kCacheLine) fetch();
        add_step<0, Rows>(totals, x, weights, spacing, table);
        add_step<1, Rows>(totals, x, weights, spacing, table);
        weights += kPairBytes;
        x += Rows * kPairColumns;
      } while (x < first_x + k * Rows);
      // The totals fill the registers. Without this barrier, GCC keeps a second copy of the sums on the
      // stack.
      if (!kHolds && Rows * Panels * kParts > isa::kRegisters / 4) asm volatile("" : : "r"(sums) : "memory");
      Vec scales[Panels];
      NPU_UNROLL
      for (int i = 0; i < Panels; ++i) scales[i] = panels[i].group_scales(group);
      NPU_UNROLL
      for (int row = 0; row < Rows; ++row) {
        NPU_UNROLL
        for (int j = 0; j < Panels * kParts; ++j) {
          const int i = j / kParts, part = j % kParts;
          isa::Floats& sum = sums[i * Rows + row].part[part];
          const isa::Ints total = totals_of(totals[row / kRowsAtOnce][i], row % kRowsAtOnce, part);
          sum = add_group(sum, total, scales[i].part[part], inputs[row].scale);
        }
      }
    }
    if constexpr (kHolds) {
      NPU_UNROLL
      for (int i = 0; i < Rows * Panels; ++i) store(reinterpret_cast<float*>(out + i), held[i]);
    }
  }

  template <int Second, int Rows, int Runs, int Panels>
  static NPU_INLINE void add_step(isa::Ints (&totals)[Runs][Panels][kStepRegisters], const int8_t* x,
                                  const uint8_t* from, int64_t spacing, ByteTable table) {
    // Whichever side is smaller stays in registers.
    constexpr int kCount = Panels * kStepRegisters, kHeld = Runs > kCount ? kCount : 1;
    NPU_UNROLL
    for (int first = 0; first < kCount; first += kHeld) {
      isa::Ints weights[kHeld];
      NPU_UNROLL
      for (int i = 0; i < kHeld; ++i) {
        const int panel = (first + i) / kStepRegisters, part = (first + i) % kStepRegisters;
        weights[i] = read_unaligned<isa::Ints>(from + panel * spacing + part * sizeof(isa::Ints) +
                                               (Int4 ? 0 : Second * kStepBytes));
        if (Int4) weights[i] = unpack<Second>(weights[i], table);
      }
      NPU_UNROLL
      for (int run = 0; run < Runs; ++run) {
        const isa::Ints inputs = inputs_of<Rows>(x + Second * isa::kDotDepth, run * kRowsAtOnce);
        NPU_UNROLL
        for (int i = 0; i < kHeld; ++i) {
          isa::Ints& total = totals[run][(first + i) / kStepRegisters][(first + i) % kStepRegisters];
          total = isa::dot_bytes(weights[i], inputs, total);
        }
      }
    }
  }

  // A step's inputs, from this row on, as `dot_bytes` takes them.
  template <int Rows>
  static NPU_INLINE isa::Ints inputs_of(const int8_t* x, int row) {
    const int8_t* const first = x + row * kPairColumns;
    if constexpr (kRowsAtOnce == 1) {
      return isa::Ints{} + read_unaligned<int32_t>(first);
    } else {
      const int8_t* const second = row + 1 < Rows ? first + kPairColumns : first;
      const Vector<int64_t, kRegisterLanes / 2> pair{read_unaligned<int64_t>(first),
                                                     read_unaligned<int64_t>(second)};
      return (isa::Ints)pair;
    }
  }

  // With two rows at once, a register has two outputs of the first row and then those of the second.
  static NPU_INLINE isa::Ints totals_of(const isa::Ints (&totals)[kStepRegisters], int row, int part) {
    if constexpr (kRowsAtOnce == 1) {
      return totals[part];
    } else {
      const isa::Ints low = totals[2 * part], high = totals[2 * part + 1];
      return isa::Ints{low[2 * row], low[2 * row + 1], high[2 * row], high[2 * row + 1]};
    }
  }
};

}  // namespace npu
