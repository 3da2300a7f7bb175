// Turns one head of a query, key or value into the numbers that attention multiplies.
#pragma once

#include <array>

#include "head_cache.h"
#include "tile.h"

namespace npu {

// The floats that `gather_head` may write.
constexpr int64_t gathered_size(int64_t features) { return round_up(features, kGroup) + kGroup; }

// Scales a head and the rotary part that a latent cache adds to it, and pads them with zeros to whole groups.
NPU_NOINLINE inline void gather_head(float* to, const float* head, int64_t head_size, const float* rope,
                                     int64_t rope_size, float scale) {
  for (int64_t i = 0; i < head_size; i += kLanes) {
    store(to + i, load_up_to(head + i, head_size - i) * splat(scale));
  }
  for (int64_t i = 0; i < rope_size; i += kLanes) {
    store(to + head_size + i, load_up_to(rope + i, rope_size - i) * splat(scale));
  }
  const int64_t size = head_size + rope_size;
  for (int64_t i = size; i < round_up(size, kGroup); i += kLanes) store(to + i, splat(0));
}

// The size of the Hadamard matrix for a key: the largest power of two that divides the key's size.
constexpr int64_t hadamard_size(int64_t key_size) { return key_size & -key_size; }

// Multiplies each `hadamard_size` features by Sylvester's Hadamard matrix of ones and minus ones. Doing so to
// a query and a key multiplies their product by that size. It spreads an outlier over all the features, so
// that the outlier does not take the whole range of int8 for itself.
NPU_NOINLINE inline void spread_outliers(float* features, int64_t key_size) {
  alignas(kCacheLine) static constexpr auto kSigns = [] {
    std::array<float, kSquare> signs{};
    for (int i = 0; i < kSquare; ++i) signs[i] = __builtin_parity(i / kLanes & i % kLanes) ? -1 : 1;
    return signs;
  }();
  for (float* part = features; part < features + key_size; part += kLanes) {
    Vec sums[2] = {};
    NPU_UNROLL
    for (int i = 0; i < kLanes; ++i) {
      sums[i % 2] = multiply_add(splat(part[i]), load(&kSigns[i * kLanes]), sums[i % 2]);
    }
    store(part, sums[0] + sums[1]);
  }
  for (int64_t distance = kLanes; distance < hadamard_size(key_size); distance *= 2) {
    for (int64_t i = 0; i < key_size; i += kLanes) {
      if (i & distance) continue;
      const Vec low = load(features + i);
      const Vec high = load(features + i + distance);
      store(features + i, low + high);
      store(features + i + distance, low - high);
    }
  }
}

// Out of line, since the compiler would otherwise keep the caller's running maximum in memory.
NPU_NOINLINE inline int32_t largest_lane(isa::Ints lanes) {
  return fold_register(lanes, [](auto a, auto b) { return a > b ? a : b; });
}

// It compares the bits, so a NaN is the largest of all. Its floor keeps a reciprocal finite.
inline float largest_magnitude(const float* values, int64_t count) {
  isa::Ints largest = bit_cast<isa::Ints>(isa::splat(0x1p-100f));
  for (int64_t i = 0; i < count; i += kRegisterLanes) {
    const isa::Ints magnitudes = read_unaligned<isa::Ints>(values + i) & INT32_MAX;
    largest = largest > magnitudes ? largest : magnitudes;
  }
  return bit_cast<float>(largest_lane(largest));
}

// Rounds whole vectors of floats to integers from -limit to limit, and returns their scale. If a float is not
// finite, neither is the scale. `to` may be `from`.
template <class Integer>
inline float round_to_integers(void* to, const float* from, int64_t count, float limit) {
  const float largest = largest_magnitude(from, count);
  const isa::Floats factor = isa::splat(limit / largest);
  for (int64_t i = 0; i < count; i += kRegisterLanes) {
    // Adding 1.5 * 2^23 rounds to an integer and leaves it in the low bits.
    const isa::Floats biased =
        isa::multiply_add(read_unaligned<isa::Floats>(from + i), factor, isa::splat(0x1.8p23f));
    const auto rounded =
        __builtin_convertvector(bit_cast<isa::Ints>(biased), Vector<Integer, kRegisterLanes>);
    std::memcpy(static_cast<Integer*>(to) + i, &rounded, sizeof(rounded));
  }
  return largest / limit;
}

// Rounds floats, which are padded to whole groups, to a floating-point type, in place.
template <class T>
inline void round_to_floats(float* floats, int64_t count) {
  for (int64_t i = 0; i < count; i += kGroup) {
    T rounded[kGroup];
    if constexpr (std::is_same_v<T, BFloat16>) {
      store_group(rounded, load(floats + i), load(floats + i + kLanes));
    } else {
      store(rounded, load(floats + i));
      store(rounded + kLanes, load(floats + i + kLanes));
    }
    std::memcpy(reinterpret_cast<T*>(floats) + i, rounded, sizeof(rounded));
  }
}

}  // namespace npu
