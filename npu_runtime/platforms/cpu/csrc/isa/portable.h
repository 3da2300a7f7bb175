// Primitives for any little-endian CPU, in the compiler's generic vectors. No fused multiply-add.
#pragma once

#include <array>
#include <cmath>

#include "generic_dot.h"

namespace npu::isa {

using Floats = Vector<float, 4>;

constexpr int kRegisters = 16;

inline Floats splat(float value) { return Floats{value, value, value, value}; }
inline Floats multiply_add(Floats a, Floats b, Floats c) { return a * b + c; }
inline Ints dot_bytes(Ints weights, Ints x, Ints sums) { return generic_dot_bytes(weights, x, sums); }

inline void interleave_bytes(Ints& first, Ints& second) {
  const auto even = bit_cast<ByteTable>(first), odd = bit_cast<ByteTable>(second);
  int8_t both[32];
  for (int i = 0; i < 32; ++i) both[i] = i % 2 ? odd[i / 2] : even[i / 2];
  first = read_unaligned<Ints>(both);
  second = read_unaligned<Ints>(both + 16);
}

inline Ints look_up_bytes(ByteTable table, Ints places) {
  ByteTable bytes = bit_cast<ByteTable>(places);
  for (int i = 0; i < 16; ++i) bytes[i] = table[bytes[i]];
  return bit_cast<Ints>(bytes);
}

inline Ints widen_to_shorts(const int8_t* from) {
  return bit_cast<Ints>(__builtin_convertvector(read_unaligned<Vector<int8_t, 8>>(from), Vector<int16_t, 8>));
}

inline Ints dot_shorts(Ints a, Ints b, Ints sums) {
  const auto low = [](Ints pairs) {
    return bit_cast<Ints>(bit_cast<Vector<uint32_t, 4>>(pairs) << 16) >> 16;
  };
  return sums + low(a) * low(b) + (a >> 16) * (b >> 16);
}

inline Floats widen(const Half* from) {
  using Words = Vector<uint32_t, 4>;
  const Words half{from[0].bits, from[1].bits, from[2].bits, from[3].bits};
  const Words fields = (half & 0x7fff) << 13;
  // The product moves the exponent's bias from 15 to 127, for subnormals too.
  const Words finite = bit_cast<Words>(bit_cast<Floats>(fields) * 0x1p112f);
  const Words magnitude = (half & 0x7c00) == 0x7c00 ? fields | 0x7f800000 : finite;
  return bit_cast<Floats>(magnitude | (half & 0x8000) << 16);
}

inline float to_float(Half value) {
  const Half padded[4] = {value, {}, {}, {}};
  return widen(padded)[0];
}

// `value` is NaN or within fp16's range. Rounds to nearest, ties to even.
inline Half to_half(float value) {
  if (std::isnan(value)) return {0x7e00};
  const float magnitude = std::fabs(value);
  const uint32_t bits = bit_cast<uint32_t>(magnitude);
  const uint32_t fields = magnitude < 0x1p-14f ? static_cast<uint32_t>(std::lrint(magnitude * 0x1p24f))
                                               : ((bits + 0xfff + (bits >> 13 & 1)) >> 13) - (112 << 10);
  return {static_cast<uint16_t>(fields | (std::signbit(value) ? 0x8000 : 0))};
}

inline std::array<Half, 4> to_halves(Floats values) {
  return {to_half(values[0]), to_half(values[1]), to_half(values[2]), to_half(values[3])};
}

}  // namespace npu::isa
