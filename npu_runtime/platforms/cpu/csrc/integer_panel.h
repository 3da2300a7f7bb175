// Where a panel of int8 or int4 weights keeps its parts. packing.py computes the same size.
//
// A panel is one run of memory, so that it is read as one stream:
//   1. A float scale for each of its 16 outputs.
//   2. For each group, 16 float16 scales and then 16 offsets, if the format has them. Padded to a cache line.
//      An offset is 8 less the zero point.
//   3. The weights, in steps of isa::kDotDepth columns. A step has those columns of each output in turn.
//      An int8 weight is increased by isa::kWeightOffset. With int4, a byte holds the weights of two steps.
#pragma once

#include "kernels.h"
#include "vec.h"

namespace npu {

constexpr int kStepBytes = isa::kDotDepth * kLanes;

// Unpacking increases 4-bit weights by this. They stay below 128, so no sum of two products passes 16 bits.
constexpr int kInt4Offset = isa::kWeightOffset ? 64 : 0;
constexpr int kSymmetricZeroPoint = 8;

inline ByteTable table_of(Levels levels) {
  // Twice the 4-bit floats.
  if (levels == Levels::kMxfp4) return ByteTable{0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};
  // Closer near zero, where most of a group's weights are.
  if (levels == Levels::kNormal) {
    return ByteTable{-64, -52, -41, -32, -24, -17, -11, -5, 0, 5, 11, 17, 24, 32, 41, 52};
  }
  return ByteTable{-8, -7, -6, -5, -4, -3, -2, -1, 0, 1, 2, 3, 4, 5, 6, 7};
}

// Each lane's entry of the table.
NPU_INLINE isa::Floats look_up_lanes(ByteTable table, isa::Ints places) {
  return __builtin_convertvector(isa::look_up_bytes(table, places << 24) >> 24, isa::Floats);
}

struct IntegerPanel {
  explicit IntegerPanel(const PackedWeight& weight)
      : groups(ceil_div(weight.depth, weight.group_size)),
        group_bytes(weight.has_group_scales * kOffsetsAt + weight.has_zero_points * kLanes),
        weights_at(round_up(kGroupsAt + groups * group_bytes, kCacheLine)),
        bytes(weights_at + weight.depth * kLanes / (weight.element == Element::kInt4 ? 2 : 1)) {}

  static constexpr int64_t kGroupsAt = kLanes * sizeof(float), kOffsetsAt = kLanes * sizeof(Half);
  const int64_t groups, group_bytes, weights_at, bytes;
};

// Where a panel's weights have column k of this lane, in bytes of int8.
constexpr int64_t step_place(int64_t k, int64_t lane) {
  return k / isa::kDotDepth * kStepBytes + lane * isa::kDotDepth + k % isa::kDotDepth;
}

constexpr int kStepRegisters = kStepBytes / sizeof(isa::Ints);

// The table that `unpack` takes.
inline ByteTable unpacking_table(const PackedWeight& weight) { return table_of(weight.levels) + kInt4Offset; }

// The first or second step of 4-bit weights that these bytes hold, as int8.
template <int Second>
NPU_INLINE isa::Ints unpack(isa::Ints packed, ByteTable table) {
  return isa::look_up_bytes(table, (Second ? packed >> 4 : packed) & 0x0f0f0f0f);
}

// The parts of one panel, for reading. A format without group scales gets ones.
class PanelReader {
 public:
  PanelReader() = default;
  PanelReader(const PackedWeight& weight, const IntegerPanel& layout, int64_t panel)
      : start_(static_cast<const uint8_t*>(weight.panels) + panel * layout.bytes),
        weights_(start_ + layout.weights_at),
        scales_(weight.has_group_scales ? start_ + layout.kGroupsAt
                                        : reinterpret_cast<const uint8_t*>(kOnes)),
        stride_(layout.group_bytes) {}

  const uint8_t* start() const { return start_; }
  const uint8_t* weights() const { return weights_; }
  Vec output_scales() const { return load(reinterpret_cast<const float*>(start_)); }
  Vec group_scales(int64_t group) const {
    return load(reinterpret_cast<const Half*>(scales_ + group * stride_));
  }

  // Only of a format with zero points.
  Vec offsets(int64_t group) const {
    constexpr int32_t kPlaces[kLanes] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    const auto bytes = read_unaligned<ByteTable>(scales_ + group * stride_ + IntegerPanel::kOffsetsAt);
    Vec offsets;
    NPU_UNROLL
    for (int i = 0; i < kParts; ++i) {
      offsets.part[i] = look_up_lanes(bytes, read_unaligned<isa::Ints>(kPlaces + i * kRegisterLanes));
    }
    return offsets;
  }

 private:
  static constexpr Vector<uint16_t, kLanes> kOnes[] = {Vector<uint16_t, kLanes>{} + 0x3c00};

  const uint8_t *start_, *weights_, *scales_;
  int64_t stride_;
};

}  // namespace npu
