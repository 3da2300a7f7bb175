// Primitives for aarch64 with NEON.
#pragma once

#include <arm_neon.h>

#include "../elements.h"

namespace npu::isa {

using Floats = float32x4_t;
using Words = uint32x4_t;

inline Floats splat(float value) { return vdupq_n_f32(value); }
inline Floats multiply_add(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
inline Floats widen(const Half* from) { return vcvt_f32_f16(read_unaligned<float16x4_t>(from)); }
inline float to_float(Half value) { return bit_cast<__fp16>(value); }
inline Half to_half(float value) { return bit_cast<Half>(static_cast<__fp16>(value)); }

}  // namespace npu::isa
