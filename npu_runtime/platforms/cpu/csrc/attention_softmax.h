// Turns one row's scores in a segment into the weights of its values, in place.
//
// `tokens` is the range that the row's tile works on, in whole groups. `seen` is the range that the row
// itself attends to. The other tokens get a weight of exactly zero, so the tile does not change the row's
// result.
#pragma once

#include "attention_segment.h"
#include "head_encoding.h"

namespace npu {

// e^x for x <= 0, to 1 part in 10,000, for weights that are rounded further. Exactly 0 below -80, as `exp`
// is.
NPU_INLINE Vec rough_exp(const Vec& exponents) {
  return map(
      [](isa::Floats x) {
        using isa::multiply_add, isa::splat;
        // e^x = 2^n * 2^r. Adding this rounds to the integer n, and leaves the exponent of 2^n in the low
        // bits.
        constexpr float kBias = 0x1.8p23f + 127;
        const isa::Floats log2_e = splat(1.44269504f);
        const isa::Floats biased_n = multiply_add(x, log2_e, splat(kBias));
        const isa::Floats r = multiply_add(x, log2_e, kBias - biased_n);
        isa::Floats series = multiply_add(splat(0.05500893f), r, splat(0.24221096f));
        series = multiply_add(series, r, splat(0.69328293f));
        series = multiply_add(series, r, splat(1));
        const auto power = bit_cast<isa::Floats>(bit_cast<Words>(biased_n) << 23);
        return x < -80.0f ? splat(0) : series * power;
      },
      exponents);
}

// Reads the int32 sums of a product with an int8 cache.
NPU_INLINE Vec load_integer_sums(const float* sums) {
  return map([](auto bits) { return __builtin_convertvector(bit_cast<isa::Ints>(bits), isa::Floats); },
             load(sums));
}

template <class T>
class SegmentSoftmax {
 public:
  SegmentSoftmax(const HeadCache& cache, const Segment& segment, Range tokens)
      : cache_(cache),
        segment_(segment),
        tokens_{tokens.begin / kGroup * kGroup, round_up(tokens.end, kGroup)} {}

  // Masks the scores outside `seen`, and returns the largest. Only int8 has a `query_scale`.
  NPU_INLINE float find_peak(float* scores, Range seen, float query_scale) const {
    Vec peaks[2] = {splat(std::numeric_limits<float>::lowest()), splat(std::numeric_limits<float>::lowest())};
    for (int64_t token = tokens_.begin; token < tokens_.end; token += kGroup) {
      const bool is_edge = token < seen.begin || token + kGroup > seen.end;
      NPU_UNROLL
      for (int half = 0; half < 2; ++half) {
        const int64_t first = token + half * kLanes;
        Vec run = load(scores + first);
        if constexpr (kIsInt8<T>) {
          const Vec key_scales = load(cache_.key_scales(segment_.keys[first / kLanes]));
          run = load_integer_sums(scores + first) * key_scales * splat(query_scale);
        }
        if (is_edge) run = masked(run, seen.begin - first, seen.end - first);
        if (is_edge || kIsInt8<T>) store(scores + first, run);
        peaks[half] = max(peaks[half], run);
      }
    }
    return lane_max(max(peaks[0], peaks[1]));
  }

  // Replaces the scores with weights in the form that products take, or in int8 with floats that
  // `round_weights` takes. Returns the sum of the weights.
  NPU_INLINE float weigh(float* scores, float peak) const {
    Vec totals = splat(0);
    for (int64_t token = tokens_.begin; token < tokens_.end; token += kGroup) {
      Vec weights[2];
      NPU_UNROLL
      for (int half = 0; half < 2; ++half) {
        const Vec exponents = load(scores + token + half * kLanes) - splat(peak);
        weights[half] = kStepRows<T> == 1 ? exp(exponents) : rough_exp(exponents);
        totals = totals + weights[half];
        if constexpr (kIsInt8<T>) weights[half] = times_value_scales(weights[half], token / kLanes + half);
      }
      using Weight = std::conditional_t<std::is_same_v<T, BFloat16>, BFloat16, float>;
      Weight group[kGroup];
      store_group(group, weights[0], weights[1]);
      std::memcpy(reinterpret_cast<Weight*>(scores) + token, group, sizeof(group));
    }
    return lane_sum(totals);
  }

  // Rounds the weights for an int8 cache to int16, and returns their scale. A segment's sums fit in int32.
  float round_weights(float* weights) const {
    static_assert(kSegmentKeys * INT16_MAX * INT8_MAX <= INT32_MAX);
    return round_to_integers<int16_t>(reinterpret_cast<int16_t*>(weights) + tokens_.begin,
                                      weights + tokens_.begin, tokens_.size(), INT16_MAX);
  }

 private:
  // Keeps the lanes from `begin` up to `end`.
  static NPU_INLINE Vec masked(const Vec& scores, float begin, float end) {
    static constexpr float kLaneNumbers[kLanes] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return map(
        [&](isa::Floats score, isa::Floats lane) {
          const isa::Floats hidden = isa::splat(-kInfinity);
          const isa::Floats from_begin = lane < begin ? hidden : score;
          return lane < end ? from_begin : hidden;
        },
        scores, load(kLaneNumbers));
  }

  // A weight of zero stays zero, whatever scale a stale slot holds.
  NPU_INLINE Vec times_value_scales(const Vec& weights, int64_t run) const {
    return map([](auto weight, auto scale) { return weight == 0 ? weight : weight * scale; }, weights,
               load(cache_.value_scales(segment_.keys[run])));
  }

  const HeadCache cache_;
  const Segment& segment_;
  const Range tokens_;
};

}  // namespace npu
