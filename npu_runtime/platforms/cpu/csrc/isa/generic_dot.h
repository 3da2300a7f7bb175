// Primitives for bytes in the compiler's generic vectors of 128 bits.
#pragma once

#include "../elements.h"

namespace npu::isa {

using Ints = Vector<int32_t, 4>;

constexpr int kWeightOffset = 0;
// Two products of int8 just fit in 16 bits, since no input is -128.
constexpr int kLargestInput = INT8_MAX;
#ifdef NPU_MULTIPLIES_BYTE_MATRICES
constexpr int kDotDepth = 8;
#else
constexpr int kDotDepth = 4;
#endif

inline auto narrow_to_bytes(Ints values) { return __builtin_convertvector(values, Vector<int8_t, 4>); }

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
