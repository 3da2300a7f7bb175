// A block of a product with int8 weights.
//
// Each group of 32 inputs is rounded to a scale of its own, so an outlier blurs only its neighbours. A
// group's sum is an exact integer, and the groups add up in order. A group's weights stay in registers while
// the rows pass by, so one loop serves any number of rows.
#pragma once

#include "product.h"
#include "vec.h"

namespace npu {

class Int8Product {
 public:
  static constexpr int64_t kBlockRows = 64, kTileRows = 1;

  // Laid out [group, row].
  struct InputGroup {
    int8_t values[kGroup];
    float scale;
    int32_t start;  // cancels isa::kWeightOffset
  };

  // Few rows are bound by memory, and take more streams unless that leaves too few tasks.
  static int strip_panels(int64_t rows, int64_t panels_per_task) {
    if (NPU_STREAMS_LONE_ROW && rows == 1) return kHeld;
    return rows <= kBlockRows / 8 && panels_per_task >= 4 ? 4 : 2;
  }

  static void prepare(InputGroup* inputs, const Product& args, Range rows) {
    const int64_t width = args.weight.in_features;
    for (int64_t row = 0; row < rows.size(); ++row) {
      const float* const x = args.input(rows.begin + row);
      for (int64_t k = 0; k < width; k += kGroup) {
        const int64_t middle = std::min(k + kLanes, width);
        quantise(inputs[k / kGroup * rows.size() + row],
                 {load_up_to(x + k, width - k), load_up_to(x + middle, width - middle)});
      }
    }
  }

  static void run(const InputGroup* inputs, const Product& args, const Block& block) {
    for (int64_t strip = block.strips.begin; strip < block.strips.end; ++strip) {
      run_strip(inputs, args, block, strip);
    }
  }

 private:
  // x86 adds two products of bytes in 16 bits, which 2 * 255 * 64 just fits.
  static constexpr float kLargestInput = 64;
  static constexpr float kLeastPeak = 1e-30f;
  static constexpr int kSteps = kGroup / kInterleaved<int8_t>;
  // The registers' worth of outputs whose weights take half of the registers.
  static constexpr int kHeld = isa::kRegisters / 2 / kSteps;
  static constexpr int64_t kGroupBytes = kGroup * kLanes, kStepBytes = kGroupBytes / kSteps;
  static constexpr int64_t kPrefetchBytes = 2048;

  static NPU_INLINE void quantise(InputGroup& group, const Vec (&halves)[2]) {
    // As integers, magnitudes order NaN last, so what is not finite spoils the scale and shows in the result.
    const auto larger = [](auto a, auto b) { return a > b ? a : b; };
    isa::Ints peaks = isa::Ints{} + bit_cast<int32_t>(kLeastPeak), totals{};
    NPU_UNROLL
    for (int i = 0; i < 2 * kParts; ++i) {
      peaks = larger(peaks, bit_cast<isa::Ints>(halves[i / kParts].part[i % kParts]) & INT32_MAX);
    }
    const auto peak = bit_cast<float>(fold_register(peaks, larger));
    NPU_UNROLL
    for (int i = 0; i < 2 * kParts; ++i) {
      // Adding 1.5 * 2^23 rounds to an integer and leaves it in the low bits.
      const isa::Floats biased = halves[i / kParts].part[i % kParts] * (kLargestInput / peak) + 0x1.8p23f;
      const auto values = bit_cast<isa::Ints>(bit_cast<Words>(biased) << 24) >> 24;
      const auto bytes = __builtin_convertvector(values, Vector<int8_t, kRegisterLanes>);
      std::memcpy(group.values + i * kRegisterLanes, &bytes, sizeof(bytes));
      totals += values;
    }
    group.scale = peak / kLargestInput;
    group.start = -isa::kWeightOffset * fold_register(totals, [](auto a, auto b) { return a + b; });
  }

  __attribute__((noinline)) static void run_strip(const InputGroup* inputs, const Product& args,
                                                  const Block& block, int64_t strip) {
    const int64_t rows = block.rows.size(), groups = ceil_div(args.weight.in_features, kGroup);
    const int64_t panels = block.panels, parts = panels * kParts;
    const auto* const first = static_cast<const int8_t*>(args.weight.panels) + strip * groups * kGroupBytes;
    isa::Floats sums[kBlockRows * 2 * kParts];
    std::fill_n(sums, rows * parts, isa::splat(0));
    const int64_t groups_at_once = NPU_STREAMS_LONE_ROW && rows == 1 ? groups : 1;
    for (int64_t group = 0; group < groups; group += groups_at_once) {
      for (int64_t part = 0; part < parts; part += kHeld) {
        const int8_t* weights[kHeld];
        NPU_UNROLL
        for (int i = 0; i < kHeld; ++i) {
          const int64_t panel = (part + i) / kParts * block.spacing;
          weights[i] =
              first + (panel * groups + group) * kGroupBytes + (part + i) % kParts * sizeof(isa::Ints);
        }
        if (groups_at_once > 1) {
          sum_row(sums + part, inputs, groups, weights);
        } else {
          add_group(sums + part * rows, inputs + group * rows, rows, weights);
        }
      }
    }
    for (int64_t i = 0; i < panels; ++i) {
      const int64_t column = (strip + i * block.spacing) * kLanes, count = args.weight.out_features - column;
      if (count <= 0) break;
      const Vec scales = load_up_to(args.weight.scales + column, count);
      const Vec bias = args.bias ? load_up_to(args.bias + column, count) : splat(0);
      for (int64_t row = 0; row < rows; ++row) {
        Vec total;
        NPU_UNROLL
        for (int j = 0; j < kParts; ++j) {
          const int64_t part = i * kParts + j;
          total.part[j] = sums[(part / kHeld * rows + row) * kHeld + part % kHeld];
        }
        float* const out = args.out + (block.rows.begin + row) * args.out_stride + column;
        store_up_to(out, count, multiply_add(total, scales, bias));
      }
    }
  }

  // What `add_group` gives over all groups of one row, with the sums and not the weights in registers.
  static NPU_INLINE void sum_row(isa::Floats* out, const InputGroup* inputs, int64_t groups,
                                 const int8_t* const (&from)[kHeld]) {
    isa::Floats sums[kHeld] = {};
    for (int64_t group = 0, offset = 0; group < groups; ++group) {
      const InputGroup& x = inputs[group];
      isa::Ints totals[kHeld];
      NPU_UNROLL
      for (isa::Ints& total : totals) total = isa::Ints{} + x.start;
      NPU_UNROLL
      for (int step = 0; step < kSteps; ++step, offset += kStepBytes) {
        const isa::Ints four = isa::Ints{} + read_unaligned<int32_t>(x.values + 4 * step);
        NPU_UNROLL
        for (int i = 0; i < kHeld; ++i) {
          prefetch(from[i], offset + kPrefetchBytes);
          totals[i] = isa::dot_bytes(read_unaligned<isa::Ints>(from[i] + offset), four, totals[i]);
        }
      }
      add_scaled(sums, totals, x.scale);
    }
    std::copy_n(sums, kHeld, out);
  }

  static NPU_INLINE void add_scaled(isa::Floats* sums, const isa::Ints (&totals)[kHeld], float scale) {
    NPU_UNROLL
    for (int i = 0; i < kHeld; ++i) {
      sums[i] =
          isa::multiply_add(__builtin_convertvector(totals[i], isa::Floats), isa::splat(scale), sums[i]);
    }
  }

  // `sums` is [rows, kHeld].
  static NPU_INLINE void add_group(isa::Floats* __restrict sums, const InputGroup* inputs, int64_t rows,
                                   const int8_t* const (&from)[kHeld]) {
    isa::Ints weights[kSteps][kHeld];
    NPU_UNROLL
    for (int step = 0; step < kSteps; ++step) {
      NPU_UNROLL
      for (int i = 0; i < kHeld; ++i) {
        weights[step][i] = read_unaligned<isa::Ints>(from[i] + step * kStepBytes);
        if (rows < kSteps) prefetch(from[i], step * kStepBytes + kPrefetchBytes);
      }
    }
    for (int64_t row = 0; row < rows; ++row, sums += kHeld) {
      const InputGroup& x = inputs[row];
      isa::Ints totals[kHeld];
      NPU_UNROLL
      for (int i = 0; i < kHeld; ++i) {
        totals[i] = isa::Ints{} + (isa::kWeightOffset ? x.start : 0);
        prefetch(from[i], (row & (kSteps - 1)) * kStepBytes + kPrefetchBytes);
      }
      NPU_UNROLL
      for (int step = 0; step < kSteps; ++step) {
        const isa::Ints four = isa::Ints{} + read_unaligned<int32_t>(x.values + 4 * step);
        NPU_UNROLL
        for (int i = 0; i < kHeld; ++i) totals[i] = isa::dot_bytes(weights[step][i], four, totals[i]);
      }
      add_scaled(sums, totals, x.scale);
    }
  }
};

}  // namespace npu
