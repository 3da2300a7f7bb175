// Primitives for x86-64 with AVX-512 F, BW, DQ and VL, with or without VNNI.
#pragma once

#include <immintrin.h>

#include "../elements.h"

namespace npu::isa {

using Floats = Vector<float, 16>;
using Ints = Vector<int32_t, 16>;

constexpr int kRegisters = 32;
constexpr int kWeightOffset = 128, kDotDepth = 4;
#ifdef __AVX512VNNI__
constexpr int kLargestInput = INT8_MAX;
#else
// Two products are added in 16 bits, which 2 * 255 * 64 just fits.
constexpr int kLargestInput = 64;
#endif

inline Floats splat(float value) { return _mm512_set1_ps(value); }
inline Floats multiply_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
inline Floats widen(const Half* from) { return _mm512_maskz_cvtph_ps(0xffff, read_unaligned<__m256i>(from)); }
inline float to_float(Half value) { return _cvtsh_ss(value.bits); }
inline auto to_halves(Floats values) {
  return _mm512_maskz_cvtps_ph(0xffff, values, _MM_FROUND_TO_NEAREST_INT);
}

inline void interleave_bytes(Ints& first, Ints& second) {
  const auto even = bit_cast<__m512i>(first), odd = bit_cast<__m512i>(second);
  first = bit_cast<Ints>(_mm512_unpacklo_epi8(even, odd));
  second = bit_cast<Ints>(_mm512_unpackhi_epi8(even, odd));
}

inline Ints look_up_bytes(ByteTable table, Ints places) {
  const __m512i tables = _mm512_maskz_broadcast_i32x4(0xffff, bit_cast<__m128i>(table));
  return bit_cast<Ints>(_mm512_shuffle_epi8(tables, bit_cast<__m512i>(places)));
}

inline auto narrow_to_bytes(Ints values) { return __builtin_convertvector(values, Vector<int8_t, 16>); }

inline Ints dot_bytes(Ints weights, Ints x, Ints sums) {
#ifdef __AVX512VNNI__
  // In assembly, since GCC copies the sums to another register around its intrinsic.
  asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(weights), "v"(x));
  return sums;
#else
  const __m512i pairs = _mm512_maddubs_epi16(bit_cast<__m512i>(weights), bit_cast<__m512i>(x));
  return sums + bit_cast<Ints>(_mm512_madd_epi16(pairs, _mm512_set1_epi16(1)));
#endif
}

inline Ints widen_to_shorts(const int8_t* from) {
  return bit_cast<Ints>(_mm512_cvtepi8_epi16(read_unaligned<__m256i>(from)));
}

inline Ints dot_shorts(Ints a, Ints b, Ints sums) {
#ifdef __AVX512VNNI__
  asm("vpdpwssd %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
  return sums;
#else
  return sums + bit_cast<Ints>(_mm512_madd_epi16(bit_cast<__m512i>(a), bit_cast<__m512i>(b)));
#endif
}

// In assembly, since the compiler would never read a number twice.
inline void add_product(Floats& sums, Floats weights, const float& x, bool reload) {
  if (reload) {
    asm("vfmadd231ps %2%{1to16%}, %1, %0" : "+v"(sums) : "v"(weights), "m"(x));
  } else {
    sums = multiply_add(splat(x), weights, sums);
  }
}

}  // namespace npu::isa
