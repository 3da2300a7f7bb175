// Primitives for x86-64 with AVX2, FMA and F16C.
#pragma once

#include <immintrin.h>

#include "../elements.h"

namespace npu::isa {

using Floats = Vector<float, 8>;
using Ints = Vector<int32_t, 8>;

constexpr int kRegisters = 16;
constexpr int kWeightOffset = 128, kDotDepth = 4;
// Two products are added in 16 bits, which 2 * 255 * 64 just fits.
constexpr int kLargestInput = 64;

inline Floats splat(float value) { return _mm256_set1_ps(value); }
inline Floats multiply_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
inline Floats widen(const Half* from) { return _mm256_cvtph_ps(read_unaligned<__m128i>(from)); }
inline float to_float(Half value) { return _cvtsh_ss(value.bits); }
inline auto to_halves(Floats values) { return _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT); }

inline void interleave_bytes(Ints& first, Ints& second) {
  const auto even = bit_cast<__m256i>(first), odd = bit_cast<__m256i>(second);
  first = bit_cast<Ints>(_mm256_unpacklo_epi8(even, odd));
  second = bit_cast<Ints>(_mm256_unpackhi_epi8(even, odd));
}

inline Ints look_up_bytes(ByteTable table, Ints places) {
  const __m256i tables = _mm256_broadcastsi128_si256(bit_cast<__m128i>(table));
  return bit_cast<Ints>(_mm256_shuffle_epi8(tables, bit_cast<__m256i>(places)));
}

// The lanes are within int8's range.
inline int64_t narrow_to_bytes(Ints values) {
  const auto both = bit_cast<__m256i>(values);
  const __m128i shorts = _mm_packs_epi32(_mm256_castsi256_si128(both), _mm256_extracti128_si256(both, 1));
  return _mm_cvtsi128_si64(_mm_packs_epi16(shorts, shorts));
}

inline Ints dot_bytes(Ints weights, Ints x, Ints sums) {
  const __m256i pairs = _mm256_maddubs_epi16(bit_cast<__m256i>(weights), bit_cast<__m256i>(x));
  sums += bit_cast<Ints>(_mm256_madd_epi16(pairs, _mm256_set1_epi16(1)));
  // Without this, GCC finds a tile's products first and adds them last, and so keeps sums on the stack.
  asm("" : "+x"(sums));
  return sums;
}

inline Ints widen_to_shorts(const int8_t* from) {
  return bit_cast<Ints>(_mm256_cvtepi8_epi16(read_unaligned<__m128i>(from)));
}

inline Ints dot_shorts(Ints a, Ints b, Ints sums) {
  return sums + bit_cast<Ints>(_mm256_madd_epi16(bit_cast<__m256i>(a), bit_cast<__m256i>(b)));
}

}  // namespace npu::isa
