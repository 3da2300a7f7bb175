// Primitives for aarch64 with NEON, with or without its dot product.
#pragma once

#include <arm_neon.h>

#include "generic_dot.h"

namespace npu::isa {

using Floats = Vector<float, 4>;

constexpr int kRegisters = 32;

inline Floats splat(float value) { return vdupq_n_f32(value); }
inline Floats multiply_add(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
inline Floats widen(const Half* from) { return vcvt_f32_f16(read_unaligned<float16x4_t>(from)); }
inline float to_float(Half value) { return bit_cast<__fp16>(value); }
inline auto to_halves(Floats values) { return vcvt_f16_f32(values); }

inline Ints dot_bytes(Ints weights, Ints x, Ints sums) {
#ifdef __ARM_FEATURE_DOTPROD
  return vdotq_s32(sums, bit_cast<int8x16_t>(weights), bit_cast<int8x16_t>(x));
#else
  return generic_dot_bytes(weights, x, sums);
#endif
}

}  // namespace npu::isa
