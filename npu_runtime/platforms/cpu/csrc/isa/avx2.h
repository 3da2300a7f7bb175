// Primitives for x86-64 with AVX2, FMA and F16C.
#pragma once

#include <immintrin.h>

#include "../elements.h"

namespace npu::isa {

using Floats = float __attribute__((vector_size(32)));
using Words = uint32_t __attribute__((vector_size(32)));

inline Floats splat(float value) { return _mm256_set1_ps(value); }
inline Floats multiply_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
inline Floats widen(const Half* from) { return _mm256_cvtph_ps(read_unaligned<__m128i>(from)); }
inline float to_float(Half value) { return _cvtsh_ss(value.bits); }
inline Half to_half(float value) { return {_cvtss_sh(value, _MM_FROUND_TO_NEAREST_INT)}; }

}  // namespace npu::isa
