// The inputs of a product with integer weights, rounded to int8.
//
// Each of the weights' groups has a scale of its own for each row, so an outlier blurs only its neighbours.
#pragma once

#include "integer_panel.h"
#include "product.h"
#include "rotation.h"
#include "rounding.h"

namespace npu {

struct InputGroup {
  float scale;
  int32_t start;  // cancels the weights' offset
  float sum;      // of the rounded inputs, with their scale
};

// The bytes of one row.
struct InputShape {
  explicit InputShape(const PackedWeight& weight)
      : value_bytes(round_up(weight.depth, kCacheLine)),
        row_bytes(value_bytes +
                  round_up(ceil_div(weight.depth, weight.group_size) * sizeof(InputGroup), kCacheLine)) {}

  const int64_t value_bytes, row_bytes;
};

// Returns what the weights' columns multiply: x in their order, scaled, rotated, and padded with zeros.
NPU_NOINLINE inline const Vec* arrange_columns(const float* x, const PackedWeight& weight) {
  struct Columns : Vec {};
  const int64_t width = weight.in_features, count = weight.depth / kLanes;
  Vec* const columns = scratch<Columns>(count);
  auto* const floats = reinterpret_cast<float*>(columns);
  if (const int32_t* const order = weight.order) {
    for (int64_t k = 0; k < weight.depth; ++k) floats[k] = order[k] < width ? x[order[k]] : 0;
    x = floats;
  } else if (width < weight.depth || !(weight.input_scales || weight.is_rotated)) {
    std::fill(std::copy_n(x, width, floats), floats + weight.depth, 0.0f);
    x = floats;
  }
  if (const float* const scales = weight.input_scales) {
    for (int64_t i = 0; i < count; ++i) columns[i] = load(x + i * kLanes) * load(scales + i * kLanes);
    x = floats;
  }
  if (weight.is_rotated) {
    for (int64_t i = 0; i < count; i += kRotatedVecs) {
      Vec block[kRotatedVecs];
      NPU_UNROLL
      for (int j = 0; j < kRotatedVecs; ++j) block[j] = load(x + (i + j) * kLanes);
      rotate(block);
      NPU_UNROLL
      for (int j = 0; j < kRotatedVecs; ++j) store(floats + (i + j) * kLanes, block[j]);
    }
  }
  return columns;
}

// The rows of one tile, which it reads in order whatever the stride of x. The values are [chunk, row, Chunk],
// and InputGroups follow as [group, row].
template <int Chunk>
class InputTile {
 public:
  // The tile has room for `height` rows, from row `first` of the block on.
  InputTile(const void* block, InputShape shape, int64_t first, int64_t height)
      : values_(static_cast<int8_t*>(const_cast<void*>(block)) + first * shape.row_bytes),
        groups_(reinterpret_cast<InputGroup*>(values_ + shape.value_bytes * height)),
        height_(height) {}

  // Column k of the first row. Those of the other rows follow at every Chunk bytes.
  int8_t* values(uint64_t k) const { return values_ + k / Chunk * Chunk * height_ + k % Chunk; }
  InputGroup* groups(int64_t group) const { return groups_ + group * height_; }

  // An input that is not finite spoils its group's scale, and so shows in the result.
  NPU_NOINLINE void fill_row(int64_t row, const float* x, const PackedWeight& weight) const {
    // The loops unroll for the usual size of a group.
    constexpr int kUsualSize = 64;
    if (weight.group_size == kUsualSize && weight.depth % kUsualSize == 0) {
      round_row<kUsualSize>(row, x, weight);
    } else {
      round_row<0>(row, x, weight);
    }
  }

 private:
  // `Size` is that of every group, or 0 for any sizes.
  template <int Size>
  NPU_INLINE void round_row(int64_t row, const float* x, const PackedWeight& weight) const {
    constexpr float kLeastPeak = 1e-30f;
    constexpr int kRun = std::min(Chunk, kLanes);
    const bool is_int4 = weight.element == Element::kInt4;
    const float largest = is_int4 ? INT8_MAX : isa::kLargestInput;
    const int32_t weight_offset = is_int4 ? kInt4Offset : isa::kWeightOffset;
    const uint64_t depth = weight.depth, group_size = Size ? Size : weight.group_size;
    const auto vecs_from = [&](uint64_t k) {
      return (Size ? Size : std::min(group_size, depth - k)) / kLanes;
    };
    const InputTile tile = *this;
    const Vec* const columns = arrange_columns(x, weight);
    // The peaks have a loop of their own, so that the rounding never waits for one.
    for (uint64_t k = 0, group = 0; k < depth; k += group_size, ++group) {
      tile.groups(group)[row].scale = peak_of(columns + k / kLanes, vecs_from(k), kLeastPeak);
    }
    for (uint64_t k = 0, group = 0; k < depth; ++group) {
      InputGroup& own = tile.groups(group)[row];
      const float peak = own.scale;
      const Vec factor = splat(largest / peak);
      isa::Ints totals{};
#pragma GCC unroll 4
      for (uint64_t left = vecs_from(k); left > 0; --left, k += kLanes) {
        // The next row of x usually follows this one.
        if (tile.height_ > 1) prefetch_closely(x, (depth + k) * sizeof(float));
        int8_t bytes[kLanes], *const to = tile.values(k) + row * Chunk;
        totals += store_rounded(bytes, columns[k / kLanes] * factor);
        for (int lane = 0; lane < kLanes; lane += kRun)
          std::memcpy(to + lane * tile.height_, bytes + lane, kRun);
      }
      const float scale = peak * (1 / largest);
      const int32_t total = fold_register(totals, [](auto a, auto b) { return a + b; });
      own = {scale, -weight_offset * total, scale * total};
    }
  }

  int8_t* values_;
  InputGroup* groups_;
  int64_t height_;
};

// Adds one group to a row's sums. Its totals are exact, so every way of finding them gives the same bits.
NPU_INLINE isa::Floats add_group(isa::Floats sums, isa::Ints totals, isa::Floats weight_scales,
                                 float input_scale) {
  const isa::Floats scaled = __builtin_convertvector(totals, isa::Floats) * weight_scales;
  return isa::multiply_add(scaled, isa::splat(input_scale), sums);
}

// The groups' totals take every zero point to be 8. This adds the difference, for Rows rows from `first` on.
template <int Rows, int Chunk>
NPU_NOINLINE void add_zero_points(Vec* sums, const InputTile<Chunk> tile, int64_t first,
                                  const PanelReader& panel, int64_t groups) {
  Vec totals[Rows];
  std::copy_n(sums, Rows, totals);
  for (int64_t group = 0; group < groups; ++group) {
    const Vec offsets = panel.group_scales(group) * panel.offsets(group);
    const InputGroup* const inputs = tile.groups(group) + first;
    NPU_UNROLL
    for (int row = 0; row < Rows; ++row)
      totals[row] = multiply_add(offsets, splat(inputs[row].sum), totals[row]);
  }
  std::copy_n(totals, Rows, sums);
}

// Scales a panel's sums for these rows, adds the bias, and writes them out.
NPU_INLINE void write_panel(const Product& args, const Block& block, Range rows, int64_t strip, int64_t index,
                            const Vec& scales, const Vec* sums) {
  const int64_t column = block.panel(strip, index) * kLanes, count = args.weight.out_features - column;
  if (count <= 0) return;
  const Vec bias = args.bias ? load_up_to(args.bias + column, count) : splat(0);
  const int64_t stride = block.out.row_stride;
  float* to = block.output(rows.begin, strip, index);
  for (const Vec* const end = sums + rows.size(); sums < end; ++sums, to += stride) {
    store_up_to(to, count, multiply_add(*sums, scales, bias));
  }
}

}  // namespace npu
