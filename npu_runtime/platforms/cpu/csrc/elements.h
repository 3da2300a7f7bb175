// The number formats that weights and the KV cache are stored in. Arithmetic is always fp32.
#pragma once

#include <cstdint>
#include <cstring>

namespace npu {

// Output columns in a weight panel, tokens in a key panel, and floats in a Vec.
constexpr int kLanes = 16;

struct Half {
  uint16_t bits;
};

// Stored only in panels, where lanes i and i + 8 share a 32-bit word: a shift or a mask widens them.
struct BFloat16 {
  uint16_t bits;
};

// The values are those of ELEMENT_CODES in library.py.
enum class Element : int64_t { kFloat = 0, kHalf = 1, kBFloat16 = 2 };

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

}  // namespace npu
