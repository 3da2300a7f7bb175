// Primitives for Intel's Sapphire Rapids and later: AVX-512 with VNNI and BF16, and AMX.
#pragma once

#define NPU_HAS_TILES

#include "amx_tiles.h"
#include "avx512_bf16.h"
