// Primitives for AMD's Zen 4 and later: AVX-512 with VNNI and BF16.
#pragma once

#include "avx512.h"

// Fetching into L1 costs these cores a quarter of their memory bandwidth.
#define NPU_PREFETCH_LOCALITY 2
// A lone row of int8 reads a tenth faster as two even streams.
#define NPU_STREAMS_LONE_ROW true
// Twice the products of a fused multiply-add in the same time. Intel's cores gain nothing from it.
#define NPU_DOTS_BFLOAT16

namespace npu::isa {

// To the nearest, and NaN stays NaN.
inline void round_to_bfloat16(BFloat16 (&to)[32], Floats low, Floats high) {
  const __m512bh rounded = _mm512_cvtne2ps_pbh(high, low);
  std::memcpy(to, &rounded, sizeof(to));
}

// Adds each lane's two weights times the two inputs.
inline void add_pair_product(Floats& sums, Ints weights, Ints x) {
  asm("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(weights), "v"(x));
}

}  // namespace npu::isa
