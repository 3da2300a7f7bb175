// A segment of a latent cache: where its tokens lie, and how they become panels of keys and of values.
#pragma once

#include <utility>

#include "attention_segment.h"

namespace npu {

// Alternates the lanes of the first halves of two registers, or those of their second halves.
template <int Half, class Register, size_t... Lane>
NPU_INLINE Register zip(Register a, Register b, std::index_sequence<Lane...>) {
  constexpr size_t kCount = sizeof...(Lane);
#ifdef __clang__
  return __builtin_shufflevector(a, b, (Half * kCount / 2 + Lane / 2 + Lane % 2 * kCount)...);
#else
  return __builtin_shuffle(a, b, Register{(Half * kCount / 2 + Lane / 2 + Lane % 2 * kCount)...});
#endif
}

template <class Register>
NPU_INLINE void transpose(Register (&square)[kRegisterLanes]) {
  constexpr int kHalf = kRegisterLanes / 2;
  constexpr std::make_index_sequence<kRegisterLanes> kEachLane;
  NPU_UNROLL
  for (int round = 1; round < kRegisterLanes; round *= 2) {
    Register zipped[kRegisterLanes];
    NPU_UNROLL
    for (int i = 0; i < kHalf; ++i) {
      zipped[2 * i] = zip<0>(square[i], square[kHalf + i], kEachLane);
      zipped[2 * i + 1] = zip<1>(square[i], square[kHalf + i], kEachLane);
    }
    NPU_UNROLL
    for (int i = 0; i < kRegisterLanes; ++i) square[i] = zipped[i];
  }
}

class LatentSegment {
 public:
  // Finds the part of `positions` that lies in segment `index`. If there is a `chosen` list, `positions` are
  // places in that list.
  NPU_NOINLINE LatentSegment(const HeadCache& cache, const int32_t* blocks, const int32_t* chosen,
                             Range positions, int64_t index)
      : cache_(cache), tokens_(tokens_in_segment(positions, index)) {
    const uint32_t block_size = cache.block_size();
    for (int64_t token = tokens_.begin; token < tokens_.end; ++token) {
      const int64_t place = index * kSegmentKeys + token;
      const uint32_t position = chosen ? chosen[place] : place;
      latents_[token] =
          cache.latent(int64_t{blocks[position / block_size]} * block_size + position % block_size);
    }
    // The rest of a run repeats the nearest token, so no other slot is read.
    std::fill(latents_, latents_ + tokens_.begin, latents_[tokens_.begin]);
    std::fill(latents_ + tokens_.end, latents_ + round_up(tokens_.end, kLanes), latents_[tokens_.end - 1]);
  }

  Range tokens() const { return tokens_; }
  void* const* latents() const { return latents_; }

  // Points `segment` to panels in the thread's scratch. The values are the first `value_size` features.
  template <class T>
  void lay_out(Segment& segment, int64_t value_size) const {
    enum class PanelByte : char {};
    const int64_t key_elements = cache_.key_size() * kLanes;
    const int64_t run_elements = key_elements + cache_.value_panels() * kSquare;
    T* const panels = reinterpret_cast<T*>(scratch<PanelByte>(kSegmentRuns * run_elements * sizeof(T)));
    segment.tokens = tokens_;
    segment.runs = units_of(tokens_, kLanes);
    for (int64_t run = segment.runs.begin; run < segment.runs.end; ++run) {
      T* const keys = panels + run * run_elements;
      lay_out_keys(keys, latents_ + run * kLanes, cache_.key_size());
      lay_out_values(keys + key_elements, latents_ + run * kLanes, value_size);
      segment.keys[run] = keys;
      segment.values[run] = keys + key_elements;
    }
    segment.pad_keys();
  }

 private:
  template <class T>
  NPU_NOINLINE static void lay_out_keys(T* panel, void* const* latents, int64_t key_size) {
    // A lane holds one step of one token.
    using Lane = std::conditional_t<sizeof(T) * kStepRows<T> == sizeof(uint32_t), uint32_t, uint16_t>;
    typedef Lane Register __attribute__((vector_size(kRegisterLanes * sizeof(Lane))));
    constexpr int64_t kSquareFeatures = kRegisterLanes * kStepRows<T>;
    int64_t feature = 0;
    for (; feature + kSquareFeatures <= key_size; feature += kSquareFeatures) {
      for (int token = 0; token < kLanes; token += kRegisterLanes) {
        Register square[kRegisterLanes];
        NPU_UNROLL
        for (int i = 0; i < kRegisterLanes; ++i) {
          square[i] = read_unaligned<Register>(static_cast<const T*>(latents[token + i]) + feature);
        }
        transpose(square);
        NPU_UNROLL
        for (int i = 0; i < kRegisterLanes; ++i) {
          const Register step = square[i];
          std::memcpy(panel + feature * kLanes + index_in_panel<T>(i * kStepRows<T>, token), &step,
                      sizeof(step));
        }
      }
    }
    for (; feature < key_size; ++feature) {
      for (int token = 0; token < kLanes; ++token) {
        panel[index_in_panel<T>(feature, token)] = static_cast<const T*>(latents[token])[feature];
      }
    }
  }

  template <class T>
  NPU_NOINLINE static void lay_out_values(T* panels, void* const* latents, int64_t value_size) {
    int64_t feature = 0;
    for (; feature + kLanes <= value_size; feature += kLanes) {
      NPU_UNROLL
      for (int token = 0; token < kLanes; token += kStepRows<T>) {
        copy_step(panels + (feature + token) * kLanes, latents + token, feature);
      }
    }
    for (int lane = 0; feature + lane < value_size; ++lane) {
      for (int token = 0; token < kLanes; ++token) {
        panels[feature * kLanes + index_in_panel<T>(token, lane)] =
            static_cast<const T*>(latents[token])[feature + lane];
      }
    }
  }

  // One step of a panel of values: 16 features of one token, or of two that alternate.
  template <class T>
  static NPU_INLINE void copy_step(T* step, void* const* latents, int64_t feature) {
    if constexpr (kStepRows<T> == 1) {
      std::memcpy(step, static_cast<const T*>(latents[0]) + feature, kLanes * sizeof(T));
    } else {
      typedef uint16_t Singles __attribute__((vector_size(kRegisterLanes * sizeof(uint16_t))));
      constexpr std::make_index_sequence<kRegisterLanes> kEachLane;
      NPU_UNROLL
      for (int i = 0; i < kLanes; i += kRegisterLanes) {
        const auto first = read_unaligned<Singles>(static_cast<const T*>(latents[0]) + feature + i);
        const auto second = read_unaligned<Singles>(static_cast<const T*>(latents[1]) + feature + i);
        const Singles low = zip<0>(first, second, kEachLane);
        const Singles high = zip<1>(first, second, kEachLane);
        std::memcpy(step + 2 * i, &low, sizeof(low));
        std::memcpy(step + 2 * i + kRegisterLanes, &high, sizeof(high));
      }
    }
  }

  const HeadCache cache_;
  const Range tokens_;
  void* latents_[kSegmentKeys];
};

}  // namespace npu
