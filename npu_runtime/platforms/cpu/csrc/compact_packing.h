// Turns plain panels of bfloat16 weights into the layout of compact_panel.h.
#pragma once

#include <array>

#include "compact_panel.h"

namespace npu {

// Splits two lines of a plain run, from this byte on.
struct SplitBytes {
  SplitBytes(const BFloat16* run, int line, int byte) {
    const BFloat16* const from = run + 2 * line * kLineWeights + byte / sizeof(BFloat16);
    low = read_unaligned<isa::Ints>(from);
    high = read_unaligned<isa::Ints>(from + kLineWeights);
    // Interleaving 32 bytes five times changes nothing, so four times undo it.
    for (int i = 0; i < 4; ++i) isa::interleave_bytes(low, high);
  }

  isa::Ints low, high;
};

// Here an exponent is the 7 bits of it that the high byte holds. The codes have 3 bits for it, and reach down
// from the panel's largest.
inline uint8_t lowest_coded_exponent(const BFloat16* plain, int64_t count) {
  constexpr int kLowestToLargest = 7, kRegisterWeights = sizeof(isa::Ints) / sizeof(BFloat16);
  using Shorts = Vector<uint16_t, kRegisterWeights>;
  Shorts largest = Shorts{} + kLowestToLargest;
  for (int64_t i = 0; i < count; i += kRegisterWeights) {
    const Shorts exponents = read_unaligned<Shorts>(plain + i) >> 8 & 0x7f;
    largest = exponents > largest ? exponents : largest;
  }
  const auto lanes = bit_cast<std::array<uint16_t, kRegisterWeights>>(largest);
  return *std::max_element(lanes.begin(), lanes.end()) - kLowestToLargest;
}

// Returns whether each of the run's weights has a code. With CodesZero, 0 takes the lowest exponent's code.
template <bool CodesZero>
bool write_coded_run(uint8_t* to, const BFloat16* run, uint8_t lowest) {
  using Bytes = Vector<uint8_t, sizeof(isa::Ints)>;
  Words all_steps{};
  for (int byte = 0; byte < kCacheLine; byte += sizeof(isa::Ints)) {
    Words codes{};
    NPU_UNROLL
    for (int line = 0; line < 2; ++line) {
      const auto [low, high] = SplitBytes(run, line, byte);
      std::memcpy(to + line * kCacheLine + byte, &low, sizeof(low));
      const auto exponents = bit_cast<Bytes>(high & 0x7f7f7f7f);
      Bytes rises = exponents - lowest;
      if constexpr (CodesZero) rises = exponents == 0 ? exponents : rises == 0 ? ~rises : rises;
      const auto steps = bit_cast<Words>(rises);
      all_steps |= steps;
      codes |= ((steps & 0x07070707) | (bit_cast<Words>(high) >> 4 & 0x08080808)) << 4 * line;
    }
    std::memcpy(to + 2 * kCacheLine + byte, &codes, sizeof(codes));
  }
  // A step below the lowest exponent has wrapped around.
  return !(fold_register(all_steps, [](auto a, auto b) { return a | b; }) & 0x80808080);
}

// Returns the number of raw runs.
template <bool CodesZero>
int64_t write_coded_panel(uint8_t* panel, const BFloat16* plain, const CompactPanel& layout, uint8_t lowest) {
  uint8_t* const is_raw = panel + sizeof(CompactPanel::Header);
  CompactPanel::Header header{};
  for (int code = 0; code < 16; ++code) {
    const int exponent = CodesZero && code % 8 == 0 ? 0 : lowest + code % 8;
    header.high_bytes[code] = (code & 8) << 4 | exponent;
  }
  for (int64_t run = 0; run < layout.runs; ++run) {
    uint8_t* const to = panel + layout.runs_at + run * layout.kRunBytes;
    is_raw[run] = !write_coded_run<CodesZero>(to, plain + run * layout.kRunWeights, lowest);
    header.raw_runs += is_raw[run];
  }
  std::memcpy(panel, &header, sizeof(header));
  return header.raw_runs;
}

// Writes all of a panel but its header's `first_raw`.
inline void write_compact_panel(uint8_t* panel, const BFloat16* plain, const CompactPanel& layout) {
  const uint8_t lowest = lowest_coded_exponent(plain, layout.runs * layout.kRunWeights);
  const int64_t raw_runs = write_coded_panel<false>(panel, plain, layout, lowest);
  // Pruned weights, and those widened from integers, have a zero in most runs.
  if (3 * raw_runs > layout.runs && write_coded_panel<true>(panel, plain, layout, lowest) > raw_runs) {
    write_coded_panel<false>(panel, plain, layout, lowest);
  }
}

inline void write_raw_highs(uint8_t* to, const BFloat16* run) {
  for (int line = 0; line < 2; ++line) {
    for (int byte = 0; byte < kCacheLine; byte += sizeof(isa::Ints)) {
      const isa::Ints high = SplitBytes(run, line, byte).high;
      std::memcpy(to + line * kCacheLine + byte, &high, sizeof(high));
    }
  }
}

}  // namespace npu
