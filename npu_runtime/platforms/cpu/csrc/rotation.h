// The Walsh-Hadamard transform of 64 floats. It spreads an outlier over all of them, so that they lose far
// less when they are rounded to one scale. Applying it twice multiplies by 64.
#pragma once

#include <utility>

#include "vec.h"

namespace npu {

constexpr int kRotatedVecs = 4, kRotationSize = kRotatedVecs * kLanes;

// The sum and the difference of the lanes that lie `Distance` apart.
template <int Distance, int... Lane>
NPU_INLINE isa::Floats butterflies(isa::Floats x, std::integer_sequence<int, Lane...> lanes) {
  const isa::Floats signs{(Lane & Distance ? -1.0f : 1.0f)...}, partners{x[Lane ^ Distance]...};
  x = isa::multiply_add(x, signs, partners);
  if constexpr (Distance > 1) return butterflies<Distance / 2>(x, lanes);
  return x;
}

NPU_INLINE void rotate(Vec (&block)[kRotatedVecs]) {
  constexpr int kCount = kRotatedVecs * kParts;
  const auto part = [&](int i) -> isa::Floats& { return block[i / kParts].part[i % kParts]; };
  NPU_UNROLL
  for (int distance = kCount / 2; distance > 0; distance /= 2) {
    NPU_UNROLL
    for (int i = 0; i < kCount; ++i) {
      if (i & distance) continue;
      const isa::Floats first = part(i), second = part(i + distance);
      part(i) = first + second;
      part(i + distance) = first - second;
    }
  }
  NPU_UNROLL
  for (int i = 0; i < kCount; ++i) {
    part(i) = butterflies<kRegisterLanes / 2>(part(i), std::make_integer_sequence<int, kRegisterLanes>());
  }
}

}  // namespace npu
