// The product of bytes for instruction sets that have none, in lanes of 16 bits.
#pragma once

#include "../elements.h"

namespace npu::isa {

using Ints = Vector<int32_t, 4>;

constexpr int kWeightOffset = 0;

inline Ints generic_dot_bytes(Ints weights, Ints x, Ints sums) {
  using Shorts = Vector<int16_t, 8>;
  const auto low = [](Ints bytes) {
    return bit_cast<Shorts>(bit_cast<Vector<uint16_t, 8>>(bytes) << 8) >> 8;
  };
  const auto high = [](Ints bytes) { return bit_cast<Shorts>(bytes) >> 8; };
  const auto pairs = bit_cast<Vector<uint32_t, 4>>(low(weights) * low(x) + high(weights) * high(x));
  return sums + (bit_cast<Ints>(pairs << 16) >> 16) + (bit_cast<Ints>(pairs) >> 16);
}

}  // namespace npu::isa
