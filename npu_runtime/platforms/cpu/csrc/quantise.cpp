// Quantises a float matrix at load, in groups of 64 columns and without calibration.
//
// int8: each group is rotated, and so are the inputs at each product. Most of int8's error would otherwise
//       come from the inputs' outliers.
// 4 bits: the columns are scaled to be alike, and the inputs take up those scales. Each group then gets the
//       best of a few scales for Levels::kNormal. A rotation would spread the error of large weights.
#include <cmath>

#include "integer_panel.h"
#include "product.h"
#include "rotation.h"
#include "rounding.h"

namespace npu {
namespace {

using Block = Vec[kRotatedVecs];
constexpr float kLeastPeak = 1e-30f;

NPU_INLINE Vec magnitude(const Vec& values) { return max(values, splat(0) - values); }

template <class T>
NPU_INLINE Vec widen(const T* from) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    Vec values;
    NPU_UNROLL
    for (int i = 0; i < kParts; ++i) {
      const auto halves = read_unaligned<Vector<uint16_t, kRegisterLanes>>(from + i * kRegisterLanes);
      values.part[i] = bit_cast<isa::Floats>(__builtin_convertvector(halves, Words) << 16);
    }
    return values;
  } else {
    return load(from);
  }
}

template <class T>
NPU_INLINE void load_block(Block& block, const Quantise& args, int64_t output, int64_t first) {
  T given[kRotationSize] = {};
  const T* const from = static_cast<const T*>(args.matrix) + output * args.in_features + first;
  if (first + kRotationSize <= args.in_features) {
    std::memcpy(given, from, sizeof(given));
  } else {
    std::memcpy(given, from, (args.in_features - first) * sizeof(T));
  }
  NPU_UNROLL
  for (int i = 0; i < kRotatedVecs; ++i) block[i] = widen(given + i * kLanes);
}

// One over each row's mean magnitude, which a single large weight moves less than a root mean square.
template <class T>
std::vector<float> find_row_factors(const Quantise& args, int64_t groups, ThreadPool& pool) {
  std::vector<float> factors(args.out_features);
  for_each_row(pool, args.out_features, args.in_features, [&](int64_t output) {
    Vec magnitudes = splat(0);
    for (int64_t group = 0; group < groups; ++group) {
      Block block;
      load_block<T>(block, args, output, group * kRotationSize);
      for (const Vec& weights : block) magnitudes = magnitudes + magnitude(weights);
    }
    factors[output] = 1 / std::max(lane_sum(magnitudes) / args.in_features, kLeastPeak);
  });
  return factors;
}

// A column's scale is its root mean square, with all rows brought to one size. One thread sums each column.
template <class T>
void find_input_scales(const Quantise& args, int64_t groups, ThreadPool& pool) {
  constexpr int64_t kRowsAhead = 16;
  // A column of zeros needs a scale too.
  constexpr float kLeastScale = 1.0f / 16;
  const std::vector<float> row_factors = find_row_factors<T>(args, groups, pool);
  pool.parallel_for(groups, [&](int64_t group) {
    Block squares = {}, block;
    for (int64_t output = 0; output < args.out_features; ++output) {
      const int64_t ahead = ((output + kRowsAhead) * args.in_features + group * kRotationSize) * sizeof(T);
      for (size_t byte = 0; byte < kRotationSize * sizeof(T); byte += kCacheLine) {
        prefetch(args.matrix, ahead + byte);
      }
      load_block<T>(block, args, output, group * kRotationSize);
      for (int i = 0; i < kRotatedVecs; ++i) {
        const Vec weights = block[i] * splat(row_factors[output]);
        squares[i] = multiply_add(weights, weights, squares[i]);
      }
    }
    float* const scales = args.input_scales + group * kRotationSize;
    std::memcpy(scales, squares, sizeof(squares));
    for (int k = 0; k < kRotationSize; ++k) {
      scales[k] = std::max(std::sqrt(scales[k] / args.out_features), kLeastScale);
    }
  });
}

float round_to_int8(uint8_t* values, Block& block) {
  rotate(block);
  const float peak = peak_of(block, kRotatedVecs, kLeastPeak);
  NPU_UNROLL
  for (int i = 0; i < kRotatedVecs; ++i)
    store_rounded(values + i * kLanes, block[i] * splat(INT8_MAX / peak));
  return peak / (INT8_MAX * kRotationSize);
}

// The code of the nearest of Levels::kNormal. A parabola passes through the points halfway between them.
NPU_INLINE Vec nearest_codes(const Vec& scaled) {
  const Vec x = min(max(scaled, splat(-64)), splat(52));
  const Vec slope = multiply_add(magnitude(x), splat(-0.00113f), splat(0.194f));
  return multiply_add(x, slope, splat(kRounder + kSymmetricZeroPoint)) - splat(kRounder);
}

NPU_INLINE Vec levels_of(const Vec& codes) {
  const auto look_up = [](isa::Floats part) {
    return look_up_lanes(table_of(Levels::kNormal), __builtin_convertvector(part, isa::Ints) & 15);
  };
  return map(look_up, codes);
}

float round_to_4_bits(uint8_t* values, const Block& block) {
  // Where the group's largest weight goes. The levels end at -64, so a scale may be negative.
  constexpr float kPeakLevels[] = {-64, -69, -58, 52, 56};
  Vec highs = splat(kLeastPeak), lows = splat(0), magnitudes = splat(0);
  for (const Vec& weights : block) {
    highs = max(highs, weights);
    lows = max(lows, splat(0) - weights);
    magnitudes = magnitudes + magnitude(weights);
  }
  const float high = lane_max(highs), low = -lane_max(lows), peak = high > -low ? high : low;
  // Large weights matter more than their share of the squared error says.
  Block importances;
  const Vec typical = splat(lane_sum(magnitudes) / kRotationSize + kLeastPeak);
  for (int i = 0; i < kRotatedVecs; ++i)
    importances[i] = splat(1) + magnitude(block[i]) * (splat(1) / typical);
  float best_factor = 0, best_scale = NAN, best_gain = -1;
  NPU_UNROLL
  for (const float peak_level : kPeakLevels) {
    const float factor = peak_level / peak;
    Vec products = splat(0), squares = splat(0);
    for (int i = 0; i < kRotatedVecs; ++i) {
      const Vec levels = levels_of(nearest_codes(block[i] * splat(factor)));
      const Vec weighed = levels * importances[i];
      products = multiply_add(weighed, block[i], products);
      squares = multiply_add(weighed, levels, squares);
    }
    // The scale of least squares, and how much of the weights' energy it keeps.
    const float product = lane_sum(products), scale = product / std::max(lane_sum(squares), 1.0f);
    if (scale * product > best_gain) {
      best_factor = factor;
      best_scale = scale;
      best_gain = scale * product;
    }
  }
  for (int i = 0; i < kRotatedVecs; ++i) {
    store_rounded(values + i * kLanes, nearest_codes(block[i] * splat(best_factor)));
  }
  return best_scale;
}

template <class T>
void quantise(const Quantise& args, ThreadPool& pool) {
  const int64_t groups = ceil_div(args.in_features, kRotationSize);
  if (args.input_scales) find_input_scales<T>(args, groups, pool);
  for_each_row(pool, args.out_features, args.in_features, [&](int64_t output) {
    for (int64_t group = 0; group < groups; ++group) {
      Block block;
      load_block<T>(block, args, output, group * kRotationSize);
      for (int i = 0; args.input_scales && i < kRotatedVecs; ++i) {
        block[i] = block[i] / load(args.input_scales + group * kRotationSize + i * kLanes);
      }
      const int64_t index = output * groups + group;
      uint8_t* const values = args.values + index * kRotationSize;
      args.scales[index] = args.input_scales ? round_to_4_bits(values, block) : round_to_int8(values, block);
    }
  });
}

}  // namespace

Error run(const Quantise& args, ThreadPool& pool) {
  with_float_type(args.element, [&](auto element) { quantise<decltype(element)>(args, pool); });
  return nullptr;
}

}  // namespace npu
