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

inline void interleave_bytes(Ints& first, Ints& second) {
  const int8x16x2_t both = vzipq_s8(bit_cast<int8x16_t>(first), bit_cast<int8x16_t>(second));
  first = bit_cast<Ints>(both.val[0]);
  second = bit_cast<Ints>(both.val[1]);
}

inline Ints look_up_bytes(ByteTable table, Ints places) {
  return bit_cast<Ints>(vqtbl1q_s8(bit_cast<int8x16_t>(table), bit_cast<uint8x16_t>(places)));
}

inline Ints dot_bytes(Ints weights, Ints x, Ints sums) {
#if defined(NPU_MULTIPLIES_BYTE_MATRICES)
  // Two rows of inputs times two outputs' weights.
  return vmmlaq_s32(sums, bit_cast<int8x16_t>(x), bit_cast<int8x16_t>(weights));
#elif defined(__ARM_FEATURE_DOTPROD)
  return vdotq_s32(sums, bit_cast<int8x16_t>(weights), bit_cast<int8x16_t>(x));
#else
  return generic_dot_bytes(weights, x, sums);
#endif
}

inline Ints widen_to_shorts(const int8_t* from) { return bit_cast<Ints>(vmovl_s8(vld1_s8(from))); }

// A tile uses each operand many times, and the compiler splits it into its two halves only once.
inline Ints dot_shorts(Ints a, Ints b, Ints sums) {
  return vmlal_s16(vmlal_s16(sums, vmovn_s32(a), vmovn_s32(b)), vshrn_n_s32(a, 16), vshrn_n_s32(b, 16));
}

}  // namespace npu::isa
