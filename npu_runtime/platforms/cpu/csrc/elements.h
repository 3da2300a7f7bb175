// The number formats that weights and the KV cache are stored in.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>

namespace npu {

// Output columns in a weight panel, tokens in a key panel, and floats in a Vec.
constexpr int kLanes = 16;

// Packed weights are padded to whole groups of inputs, and to whole strips of outputs.
constexpr int kGroup = 32, kPaddedOutputs = 4 * kLanes;

// The most integer weights that share a scale, along the inputs.
constexpr int kLargestGroup = 128;

struct Half {
  uint16_t bits;
};

struct BFloat16 {
  uint16_t bits;
};

// How many successive rows of a panel share a lane's word. A shift or a mask widens either bfloat16.
template <class T>
constexpr int kInterleaved = std::is_same_v<T, Half> ? 1 : sizeof(uint32_t) / sizeof(T);

// As in library.py. kRoundingBFloat16 is bfloat16 whose products may round their inputs to it too.
enum class Element : int64_t {
  kFloat = 0,
  kHalf = 1,
  kBFloat16 = 2,
  kInt8 = 3,
  kRoundingBFloat16 = 4,
  kInt4 = 5
};

constexpr bool is_integer(Element element) { return element == Element::kInt8 || element == Element::kInt4; }

template <class T, int Lanes>
using Vector __attribute__((vector_size(Lanes * sizeof(T)))) = T;

using ByteTable = Vector<int8_t, 16>;

// What the 16 codes of a 4-bit weight stand for. As in packing.py.
enum class Levels : int64_t { kIntegers = 0, kMxfp4 = 1, kNormal = 2 };

template <class To, class From>
inline To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  std::memcpy(&to, &from, sizeof(To));
  return to;
}

template <class To>
inline To read_unaligned(const void* from) {
  To to;
  std::memcpy(&to, from, sizeof(To));
  return to;
}

constexpr int64_t ceil_div(int64_t value, int64_t divisor) { return (value + divisor - 1) / divisor; }
constexpr int64_t round_up(int64_t value, int64_t unit) { return ceil_div(value, unit) * unit; }

}  // namespace npu
