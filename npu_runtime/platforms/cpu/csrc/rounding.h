// Rounds floats to small integers.
#pragma once

#include "vec.h"

namespace npu {

// Adding this rounds a float of a smaller magnitude to an integer, and leaves that in the low bits.
constexpr float kRounder = 0x1.8p23f;

// The largest magnitude, and at least `least`. It is not finite if any of the values is not.
NPU_INLINE float peak_of(const Vec* values, int count, float least) {
  // As integers, magnitudes order NaN last.
  const auto larger = [](auto a, auto b) { return a > b ? a : b; };
  isa::Ints peaks = isa::Ints{} + bit_cast<int32_t>(least);
  for (int i = 0; i < count; ++i) {
    for (const isa::Floats& part : values[i].part)
      peaks = larger(peaks, bit_cast<isa::Ints>(part) & INT32_MAX);
  }
  return bit_cast<float>(fold_register(peaks, larger));
}

// Stores the low byte of each value's nearest integer, and returns their sums as int8, lane by lane.
NPU_INLINE isa::Ints store_rounded(void* to, const Vec& values) {
  isa::Ints sums{};
  NPU_UNROLL
  for (int i = 0; i < kParts; ++i) {
    const auto integers = bit_cast<isa::Ints>(bit_cast<Words>(values.part[i] + kRounder) << 24) >> 24;
    const auto bytes = isa::narrow_to_bytes(integers);
    std::memcpy(static_cast<char*>(to) + i * kRegisterLanes, &bytes, kRegisterLanes);
    sums += integers;
  }
  return sums;
}

}  // namespace npu
