// A panel of bfloat16 weights in about 12 bits each, without loss. packing.py computes the same size.
//
// A weight's high byte is its sign and all but one bit of its exponent. Nearly all weights of a panel have
// one of 16 such bytes, so 4 bits name it. The few runs that have another keep their high bytes as they are,
// in `raw_highs`. A run is 8 rows of the plain panel.
//
// A panel is a Header, then a byte for each run that says whether it is raw, padding to a cache line, and
// then each run's low bytes and codes.
#pragma once

#include <numeric>

#include "kernels.h"
#include "vec.h"

namespace npu {

// As COMPACTING_BUILDS in library.py. AMX reads its weights straight from memory, and Arm is not measured.
#if defined(__AVX2__) && !defined(NPU_HAS_TILES)
constexpr bool kCompactsWeights = true;
#else
constexpr bool kCompactsWeights = false;
#endif

struct CompactPanel {
  static constexpr int kRunDepth = 8, kRunWeights = kRunDepth * kLanes, kRunBytes = kRunWeights * 3 / 2;

  struct Header {
    ByteTable high_bytes;
    int64_t first_raw, raw_runs;
  };

  explicit CompactPanel(int64_t depth)
      : runs(depth / kRunDepth),
        runs_at(round_up(sizeof(Header) + runs, kCacheLine)),
        bytes(runs_at + runs * kRunBytes) {}

  const int64_t runs, runs_at, bytes;
};

// A run's low bytes fill two cache lines, and so do its high bytes. Interleaving a line of each gives two
// lines of the plain panel. A code's low half is for the first line of high bytes, and its high half for the
// second.
constexpr int kLineWeights = kCacheLine / sizeof(BFloat16);

// Reads panels that lie `spacing` bytes apart, run by run.
template <int Panels>
class CompactReader {
 public:
  CompactReader(const PackedWeight& weight, const uint8_t* first_panel, int64_t spacing, int64_t first_run)
      : start_(first_panel),
        is_raw_(first_panel + sizeof(CompactPanel::Header) + first_run),
        run_(first_panel + CompactPanel(weight.depth).runs_at + first_run * CompactPanel::kRunBytes),
        spacing_(spacing) {
    for (int i = 0; i < Panels; ++i) {
      const auto header = read_unaligned<CompactPanel::Header>(start_ + i * spacing);
      const uint8_t* const flags = is_raw_ + i * spacing;
      const int64_t passed = std::accumulate(flags - first_run, flags, 0);
      raw_[i] = weight.raw_highs + (header.first_raw + passed) * CompactPanel::kRunWeights;
      // The raw runs of later panels follow, so this also fetches those that the next reader starts with.
      prefetch_range(raw_[i], (header.raw_runs - passed) * CompactPanel::kRunWeights + kRawBytesAhead);
    }
  }

  // Writes the next run of each panel as the plain layout has it, `offset` weights after its place in `to`.
  NPU_INLINE void expand(BFloat16* const (&to)[Panels], int64_t offset) {
    NPU_UNROLL
    for (int i = 0; i < Panels; ++i) expand_one(to[i] + offset, i);
    run_ += CompactPanel::kRunBytes;
    ++is_raw_;
  }

 private:
  static constexpr int64_t kRawBytesAhead = 4 * CompactPanel::kRunWeights;

  NPU_INLINE void expand_one(BFloat16* to, int panel) {
    const uint8_t* const run = run_ + panel * spacing_;
    const auto table = read_unaligned<ByteTable>(start_ + panel * spacing_);
    const bool is_raw = is_raw_[panel * spacing_];
    NPU_UNROLL
    for (int byte = 0; byte < kCacheLine; byte += sizeof(isa::Ints)) {
      const auto codes = read_unaligned<isa::Ints>(run + 2 * kCacheLine + byte);
      isa::Ints highs[] = {isa::look_up_bytes(table, codes & 0x0f0f0f0f),
                           isa::look_up_bytes(table, codes >> 4 & 0x0f0f0f0f)};
      if (__builtin_expect(is_raw, 0)) {
        for (int line = 0; line < 2; ++line) {
          highs[line] = read_unaligned<isa::Ints>(raw_[panel] + line * kCacheLine + byte);
        }
        if (byte + sizeof(isa::Ints) == kCacheLine) raw_[panel] += CompactPanel::kRunWeights;
      }
      NPU_UNROLL
      for (int line = 0; line < 2; ++line) {
        auto first = read_unaligned<isa::Ints>(run + line * kCacheLine + byte), second = highs[line];
        isa::interleave_bytes(first, second);
        BFloat16* const place = to + 2 * line * kLineWeights + byte / sizeof(BFloat16);
        std::memcpy(place, &first, sizeof(first));
        std::memcpy(place + kLineWeights, &second, sizeof(second));
      }
    }
  }

  const uint8_t *const start_, *is_raw_, *run_, *raw_[Panels];
  const int64_t spacing_;
};

}  // namespace npu
