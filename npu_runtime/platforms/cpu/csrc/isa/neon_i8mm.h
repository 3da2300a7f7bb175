// Primitives for aarch64 with NEON, its products of int8 matrices, and its dot product of bfloat16.
#pragma once

#define NPU_DOTS_BFLOAT16
#define NPU_MULTIPLIES_BYTE_MATRICES

#include "neon.h"

namespace npu::isa {

// To the nearest, and NaN stays NaN.
inline void round_to_bfloat16(BFloat16* to, Floats low, Floats high) {
  const bfloat16x8_t rounded = vcvtq_high_bf16_f32(vcvtq_low_bf16_f32(low), high);
  std::memcpy(to, &rounded, sizeof(rounded));
}

// Adds each lane's two weights times the two inputs.
inline void add_pair_product(Floats& sums, Ints weights, Ints x) {
  sums = vbfdotq_f32(sums, vreinterpretq_bf16_s32(weights), vreinterpretq_bf16_s32(x));
}

}  // namespace npu::isa
