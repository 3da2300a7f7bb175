// Sixteen floats, in as many registers as the instruction set needs. Every kernel is written once on this.
//
// Among an instruction set's primitives, `dot_bytes` adds kDotDepth products of bytes to each lane's sum. It
// takes weights that were increased by kWeightOffset. With int8 weights, inputs reach ±kLargestInput.
// `dot_shorts` adds two products of int16 to each lane's sum, and `widen_to_shorts` reads int8 as such pairs.
// `look_up_bytes` replaces each byte, from 0 to 15, by that entry of a table. `interleave_bytes` takes
// 16 bytes of each of two registers in turn, and puts the 32 back in the same places.
#pragma once

#include <algorithm>
#include <limits>

#include NPU_ISA_HEADER

#ifndef NPU_PREFETCH_LOCALITY
#define NPU_PREFETCH_LOCALITY 3
#endif
#ifndef NPU_LONE_ROW_STREAMS
#define NPU_LONE_ROW_STREAMS 4
#endif
#ifndef NPU_FLOAT_PREFETCH_BYTES
#define NPU_FLOAT_PREFETCH_BYTES 1024
#endif
#ifndef NPU_INTEGER_PREFETCH_BYTES
#define NPU_INTEGER_PREFETCH_BYTES 4096
#endif
#define NPU_INLINE inline __attribute__((always_inline))
#define NPU_NOINLINE __attribute__((noinline))
#define NPU_UNROLL _Pragma("GCC unroll 16")

namespace npu {

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr int kRegisterLanes = sizeof(isa::Floats) / sizeof(float);
constexpr int kParts = kLanes / kRegisterLanes;

using Words = Vector<uint32_t, kRegisterLanes>;

struct Vec {
  isa::Floats part[kParts];
};

template <class Operation, class... Vecs>
NPU_INLINE Vec map(Operation operation, const Vecs&... operands) {
  Vec result;
  NPU_UNROLL
  for (int i = 0; i < kParts; ++i) result.part[i] = operation(operands.part[i]...);
  return result;
}

NPU_INLINE Vec splat(float value) {
  return map([value] { return isa::splat(value); });
}
NPU_INLINE Vec operator+(const Vec& a, const Vec& b) {
  return map([](auto x, auto y) { return x + y; }, a, b);
}
NPU_INLINE Vec operator-(const Vec& a, const Vec& b) {
  return map([](auto x, auto y) { return x - y; }, a, b);
}
NPU_INLINE Vec operator*(const Vec& a, const Vec& b) {
  return map([](auto x, auto y) { return x * y; }, a, b);
}
NPU_INLINE Vec operator/(const Vec& a, const Vec& b) {
  return map([](auto x, auto y) { return x / y; }, a, b);
}
NPU_INLINE Vec max(const Vec& a, const Vec& b) {
  return map([](auto x, auto y) { return x > y ? x : y; }, a, b);
}
NPU_INLINE Vec min(const Vec& a, const Vec& b) {
  return map([](auto x, auto y) { return x < y ? x : y; }, a, b);
}
NPU_INLINE Vec multiply_add(const Vec& a, const Vec& b, const Vec& c) {
  return map([](auto x, auto y, auto z) { return isa::multiply_add(x, y, z); }, a, b, c);
}
NPU_INLINE Vec zero_below(const Vec& values, float floor) {
  return map([floor](auto x) { return x < floor ? isa::splat(0) : x; }, values);
}

NPU_INLINE Vec load(const float* from) {
  Vec result;
  NPU_UNROLL
  for (int i = 0; i < kParts; ++i) {
    result.part[i] = read_unaligned<isa::Floats>(from + i * kRegisterLanes);
  }
  return result;
}

NPU_INLINE Vec load(const Half* from) {
  Vec result;
  NPU_UNROLL
  for (int i = 0; i < kParts; ++i) result.part[i] = isa::widen(from + i * kRegisterLanes);
  return result;
}

// Never faults, wherever that is.
NPU_INLINE void prefetch(const void* base, int64_t offset) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(base) + offset), 0,
                     NPU_PREFETCH_LOCALITY);
}

// Into the L1 cache on every CPU.
NPU_INLINE void prefetch_closely(const void* base, int64_t offset) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(base) + offset));
}

NPU_INLINE void prefetch_range(const void* start, int64_t bytes) {
  constexpr int64_t kLineBytes = 64;
  for (int64_t offset = 0; offset < bytes; offset += kLineBytes) prefetch(start, offset);
}

NPU_INLINE void store(float* to, const Vec& values) {
  NPU_UNROLL
  for (int i = 0; i < kParts; ++i) {
    const isa::Floats part = values.part[i];
    std::memcpy(to + i * kRegisterLanes, &part, sizeof(part));
  }
}

// Saturates, and keeps NaN.
NPU_INLINE void store(Half* to, const Vec& values) {
  constexpr float kLargest = 65504;
  NPU_UNROLL
  for (int i = 0; i < kParts; ++i) {
    const isa::Floats part = values.part[i] > kLargest ? isa::splat(kLargest) : values.part[i];
    const auto halves = isa::to_halves(part < -kLargest ? isa::splat(-kLargest) : part);
    std::memcpy(to + i * kRegisterLanes, &halves, sizeof(halves));
  }
}

// Out of line, since few rows are ragged and many loops are unrolled.
__attribute__((noinline, cold)) inline void copy_lanes(float* to, const float* from, int64_t count) {
  for (int64_t i = 0; i < count; ++i) to[i] = from[i];
}

// Reads no more than `count` floats; the other lanes get `fill`.
NPU_INLINE Vec load_up_to(const float* from, int64_t count, float fill = 0) {
  if (__builtin_expect(count >= kLanes, 1)) return load(from);
  float lanes[kLanes];
  store(lanes, splat(fill));
  copy_lanes(lanes, from, count);
  return load(lanes);
}

NPU_INLINE void store_up_to(float* to, int64_t count, const Vec& values) {
  if (__builtin_expect(count >= kLanes, 1)) return store(to, values);
  float lanes[kLanes];
  store(lanes, values);
  copy_lanes(to, lanes, count);
}

// Calls `body` with the start and the lanes of each vector in a row. The ragged end has a call of its own,
// since a loop that may call `copy_lanes` keeps its sums on the stack.
template <class Body>
NPU_INLINE void for_each_vec(int64_t width, Body body) {
  int64_t i = 0;
  for (; i + kLanes <= width; i += kLanes) body(i, kLanes);
  if (i < width) body(i, width - i);
}

template <class Register, class Operation>
NPU_INLINE auto fold_register(Register values, Operation operation) {
  using Lane = std::decay_t<decltype(values[0])>;
  if constexpr (sizeof(values) == 16) {
    values = operation(values, Register{values[2], values[3], values[2], values[3]});
    return Lane{operation(values, Register{values[1], values[1], values[1], values[1]})[0]};
  } else {
    typedef Lane Halved __attribute__((vector_size(sizeof(values) / 2)));
    Halved low, high;
    std::memcpy(&low, &values, sizeof(low));
    std::memcpy(&high, reinterpret_cast<const char*>(&values) + sizeof(low), sizeof(high));
    return fold_register(operation(low, high), operation);
  }
}

// Folds the lanes in halves, so the order is the same for every register width.
template <class Operation>
NPU_INLINE float fold(Vec values, Operation operation) {
  NPU_UNROLL
  for (int half = kParts / 2; half > 0; half /= 2) {
    for (int i = 0; i < half; ++i) values.part[i] = operation(values.part[i], values.part[i + half]);
  }
  return fold_register(values.part[0], operation);
}

NPU_INLINE float lane_sum(const Vec& values) {
  return fold(values, [](auto a, auto b) { return a + b; });
}
NPU_INLINE float lane_max(const Vec& values) {
  return fold(values, [](auto a, auto b) { return a > b ? a : b; });
}

// e^x to about 2 ulp. Exactly 1 at 0, and exactly 0 below -80, which keeps slow subnormals out of later sums.
NPU_INLINE Vec exp(const Vec& exponents) {
  return map(
      [](isa::Floats given) {
        using isa::multiply_add, isa::splat;
        const isa::Floats x = given > 88.0f ? splat(88.0f) : given;
        // x = n ln 2 + r. Adding 1.5 * 2^23 rounds to an integer and leaves it in the low bits.
        const isa::Floats biased_n = multiply_add(x, splat(1.44269504f), splat(0x1.8p23f));
        const isa::Floats n = biased_n - 0x1.8p23f;
        isa::Floats r = multiply_add(n, splat(-0x1.62e4p-1f), x);
        r = multiply_add(n, splat(-0x1.7f7d1cp-20f), r);
        isa::Floats series = splat(1.0f / 720);
        NPU_UNROLL
        for (float term : {1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f}) {
          series = multiply_add(series, r, splat(term));
        }
        const auto power = bit_cast<isa::Floats>((bit_cast<Words>(biased_n) + 127) << 23);
        return x < -80.0f ? splat(0) : series * power;
      },
      exponents);
}

NPU_INLINE Vec sigmoid(const Vec& x) { return splat(1) / (splat(1) + exp(splat(0) - x)); }
NPU_INLINE Vec silu(const Vec& x) { return x / (splat(1) + exp(splat(0) - x)); }

NPU_INLINE float sum_of_squares(const float* x, int64_t width) {
  Vec squares = splat(0);
  for_each_vec(width, [&](int64_t i, int64_t count) {
    const Vec values = load_up_to(x + i, count);
    squares = multiply_add(values, values, squares);
  });
  return lane_sum(squares);
}

}  // namespace npu
