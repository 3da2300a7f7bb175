// The inner loop of a product of floats.
//
// A panel is a matrix of `depth` rows by 16 columns, stored row by row. Each output is one running sum
// over the depth, in order. Tile shapes therefore change the speed and never the result.
#pragma once

#include <type_traits>

#include "vec.h"

namespace npu {
namespace isa {

// A template, so that an instruction set's own version is preferred.
template <class Register>
inline void add_product(Register& sums, Register weights, const float& x, bool /*reload*/) {
  sums = multiply_add(splat(x), weights, sums);
}

}  // namespace isa

// Few rows take several panels at once, to keep enough independent sums in flight.
constexpr int tile_panels(int rows) {
  if (kParts == 1) return rows <= 6 ? 4 : 2;
  return rows == 1 ? 4 : rows <= 3 ? 2 : 1;
}

// Memory to fetch during a tile: starts `offset` bytes from each panel, and moves `stride` bytes per two
// rows.
struct Prefetch {
  int64_t offset;
  int64_t stride;
};

// The first or second of the two rows that start here.
template <int Second, class T>
NPU_INLINE Vec load_row(const T* pair) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    Vec row;
    NPU_UNROLL
    for (int i = 0; i < kParts; ++i) {
      const auto words = read_unaligned<Words>(pair + 2 * i * kRegisterLanes);
      row.part[i] = bit_cast<isa::Floats>(Second ? words & 0xffff0000u : words << 16);
    }
    return row;
  } else {
    return load(pair + Second * kLanes);
  }
}

template <int Second, int Rows, int Panels, class T>
NPU_INLINE void accumulate_row(Vec (&sums)[Rows][Panels], const float* x, int64_t x_stride,
                               const T* const (&panels)[Panels], int64_t k) {
  // Whichever side is smaller stays in registers.
  constexpr int kHeld = Rows > Panels * kParts ? Panels : 1;
  NPU_UNROLL
  for (int first = 0; first < Panels; first += kHeld) {
    Vec weights[kHeld];
    NPU_UNROLL
    for (int i = 0; i < kHeld; ++i) weights[i] = load_row<Second>(panels[first + i] + k * kLanes);
    NPU_UNROLL
    for (int row = 0; row < Rows; ++row) {
      // Reading x in each product saves an instruction and costs a load. Every other row balances the two.
      const bool reload = Panels == 2 && row % 2;
      NPU_UNROLL
      for (int i = 0; i < kHeld * kParts; ++i) {
        isa::add_product(sums[row][first + i / kParts].part[i % kParts], weights[i / kParts].part[i % kParts],
                         x[row * x_stride + k + Second], reload);
      }
    }
  }
}

template <int Rows, int Panels, class T>
NPU_INLINE void add_pair(Vec (&sums)[Rows][Panels], const float* x, int64_t x_stride,
                         const T* const (&panels)[Panels], int64_t k) {
  accumulate_row<0>(sums, x, x_stride, panels, k);
  accumulate_row<1>(sums, x, x_stride, panels, k);
}

#ifdef NPU_DOTS_BFLOAT16
NPU_INLINE void store_group(BFloat16 (&to)[kGroup], const Vec& low, const Vec& high) {
  const Vec halves[] = {low, high};
  NPU_UNROLL
  for (int i = 0; i < 2 * kParts; i += 2) {
    isa::round_to_bfloat16(to + i * kRegisterLanes, halves[i / kParts].part[i % kParts],
                           halves[(i + 1) / kParts].part[(i + 1) % kParts]);
  }
}

template <int Rows, int Panels>
NPU_INLINE void add_pair(Vec (&sums)[Rows][Panels], const BFloat16* x, int64_t x_stride,
                         const BFloat16* const (&panels)[Panels], int64_t k) {
  isa::Ints weights[Panels * kParts];
  NPU_UNROLL
  for (int i = 0; i < Panels * kParts; ++i) {
    weights[i] = read_unaligned<isa::Ints>(panels[i / kParts] + k * kLanes + i % kParts * 2 * kRegisterLanes);
  }
  NPU_UNROLL
  for (int row = 0; row < Rows; ++row) {
    const isa::Ints pair = isa::Ints{} + read_unaligned<int32_t>(x + row * x_stride + k);
    NPU_UNROLL
    for (int i = 0; i < Panels * kParts; ++i) {
      isa::add_pair_product(sums[row][i / kParts].part[i % kParts], weights[i], pair);
    }
  }
}
#endif

template <int Rows, int Panels, class Input, class T>
NPU_INLINE void accumulate_pair(Vec (&sums)[Rows][Panels], const Input* x, int64_t x_stride,
                                const T* const (&panels)[Panels], int64_t k, Prefetch& ahead) {
  NPU_UNROLL
  for (const T* panel : panels) prefetch(panel, ahead.offset);
  ahead.offset += ahead.stride;
  add_pair(sums, x, x_stride, panels, k);
}

NPU_INLINE void store_group(float (&to)[kGroup], const Vec& low, const Vec& high) {
  store(to, low);
  store(to + kLanes, high);
}

// Calls `body` with `rows`, from `Least` to `Most`, as a compile-time constant.
template <int Most, int Least = 1, class Body>
NPU_INLINE void with_tile_rows(int64_t rows, Body body) {
  if (rows == Most) return body(std::integral_constant<int, Most>());
  if constexpr (Most > Least) with_tile_rows<Most - 1, Least>(rows, body);
}

}  // namespace npu
