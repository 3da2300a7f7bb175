// The one matrix-product loop, under both `linear` and attention.
//
// A panel is a matrix of `depth` rows by 16 columns, stored row by row. Each output is one running sum
// over the depth, in order. Tile shapes therefore change the speed and never the result.
#pragma once

#include <type_traits>

#include "vec.h"

namespace npu {

constexpr int kMaxTileRows = 6;

// Few rows take several panels at once, to keep enough independent sums in flight.
constexpr int tile_panels(int rows) { return rows == 1 ? 4 : rows <= 3 ? 2 : 1; }

// Memory to fetch during a tile: starts `offset` bytes from each panel, and moves `stride` bytes per two
// rows.
struct Prefetch {
  int64_t offset;
  int64_t stride;
};

template <int Rows, int Panels, class T>
NPU_INLINE void accumulate_row(Vec (&sums)[Rows][Panels], const float* x, int64_t x_stride,
                               const T* const (&panels)[Panels], int64_t k) {
  NPU_UNROLL
  for (int panel = 0; panel < Panels; ++panel) {
    const Vec weights = load(panels[panel] + k * kLanes);
    NPU_UNROLL
    for (int row = 0; row < Rows; ++row) {
      sums[row][panel] = multiply_add(splat(x[row * x_stride + k]), weights, sums[row][panel]);
    }
  }
}

// sums[row][panel] += x[row, :depth] . panels[panel]
template <int Rows, int Panels, class T>
NPU_INLINE void accumulate(Vec (&sums)[Rows][Panels], const float* x, int64_t x_stride,
                           const T* const (&panels)[Panels], int64_t depth, Prefetch prefetch) {
  int64_t k = 0;
  for (; k + 2 <= depth; k += 2, prefetch.offset += prefetch.stride) {
    NPU_UNROLL
    for (const T* panel : panels) {
      const uintptr_t address = reinterpret_cast<uintptr_t>(panel) + prefetch.offset;
      __builtin_prefetch(reinterpret_cast<const void*>(address));
    }
    accumulate_row(sums, x, x_stride, panels, k);
    accumulate_row(sums, x, x_stride, panels, k + 1);
  }
  if (k < depth) accumulate_row(sums, x, x_stride, panels, k);
}

// Calls `body` with `rows`, from 1 to kMaxTileRows, as a compile-time constant.
template <int Most = kMaxTileRows, class Body>
NPU_INLINE void with_tile_rows(int64_t rows, Body body) {
  if (rows == Most) return body(std::integral_constant<int, Most>());
  if constexpr (Most > 1) with_tile_rows<Most - 1>(rows, body);
}

// Where part `index` starts when `total` is cut into `parts` of nearly equal size.
constexpr int64_t even_split(int64_t total, int64_t parts, int64_t index) { return total * index / parts; }

}  // namespace npu
