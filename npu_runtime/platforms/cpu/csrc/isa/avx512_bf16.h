// Primitives for AVX-512 with VNNI and BF16: AMD's Zen 4 and later, and Intel's Cooper Lake.
#pragma once

#include "avx512.h"

// Fetching into L1 costs Zen 4 a quarter of its memory bandwidth.
#define NPU_PREFETCH_LOCALITY 2
#ifndef NPU_HAS_TILES
// On AMD's cores, a lone row reads integer weights faster as two streams than as four.
#define NPU_LONE_ROW_STREAMS 2
// Zen 4 and Zen 5 wait for their weights unless a few rows fetch them from farther ahead.
#define NPU_FLOAT_PREFETCH_BYTES 2560
#define NPU_INTEGER_PREFETCH_BYTES 6144
#endif
#define NPU_DOTS_BFLOAT16

namespace npu::isa {

// To the nearest, and NaN stays NaN.
inline void round_to_bfloat16(BFloat16* to, Floats low, Floats high) {
  const __m512bh rounded = _mm512_cvtne2ps_pbh(high, low);
  std::memcpy(to, &rounded, sizeof(rounded));
}

// Adds each lane's two weights times the two inputs.
inline void add_pair_product(Floats& sums, Ints weights, Ints x) {
  asm("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(weights), "v"(x));
}

}  // namespace npu::isa
