// Primitives for x86-64 with AVX2, FMA and F16C.
#pragma once

#include <immintrin.h>

#include "../elements.h"

namespace npu::isa {

using Floats = Vector<float, 8>;
using Ints = Vector<int32_t, 8>;

constexpr int kRegisters = 16;
constexpr int kWeightOffset = 128;

inline Floats splat(float value) { return _mm256_set1_ps(value); }
inline Floats multiply_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
inline Floats widen(const Half* from) { return _mm256_cvtph_ps(read_unaligned<__m128i>(from)); }
inline float to_float(Half value) { return _cvtsh_ss(value.bits); }
inline auto to_halves(Floats values) { return _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT); }

inline Ints dot_bytes(Ints weights, Ints x, Ints sums) {
  const __m256i pairs = _mm256_maddubs_epi16(bit_cast<__m256i>(weights), bit_cast<__m256i>(x));
  return sums + bit_cast<Ints>(_mm256_madd_epi16(pairs, _mm256_set1_epi16(1)));
}

}  // namespace npu::isa
