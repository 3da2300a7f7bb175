// The activations of MLPs, which a matmul may apply itself.
#pragma once

#include "kernels.h"
#include "rounding.h"
#include "vec.h"

namespace npu {

// Calls `body` with a function from gates and ups to their activations.
template <class Body>
NPU_INLINE void with_activation(const Activation& activation, const Body& body) {
  if (!activation.is_clamped) return body([](const Vec& gate, const Vec& up) { return silu(gate) * up; });
  const float alpha = activation.alpha;
  const float limit = activation.limit;
  body([alpha, limit](const Vec& gate, const Vec& up) {
    // With the limits first, a NaN passes through.
    const Vec clamped_gate = min(splat(limit), gate);
    const Vec clamped_up = max(splat(-limit), min(splat(limit), up));
    return clamped_gate / (splat(1) + exp(clamped_gate * splat(-alpha))) * (clamped_up + splat(1));
  });
}

// Sets each of `sums` to the polynomial of its `x`. The highest power's coefficient comes first.
template <int Count, int Terms>
NPU_INLINE void polynomials(Vec (&sums)[Count], const Vec (&x)[Count], const float (&coefficients)[Terms]) {
  NPU_UNROLL
  for (int term = 0; term < Terms; ++term) {
    const Vec coefficient = splat(coefficients[term]);
    NPU_UNROLL
    for (int i = 0; i < Count; ++i) sums[i] = term ? multiply_add(sums[i], x[i], coefficient) : coefficient;
  }
}

// x times the normal distribution function. Its tail is 2 to the power of a polynomial, which needs no
// division. The coefficients are minimax fits, with which the tail is within 3e-7 of the exact one.
// Each step waits for the one before, so several vectors take their steps together.
template <int Count>
NPU_INLINE void gelu(Vec (&x)[Count]) {
  static constexpr float kLogOfTail[] = {6.12061194e-06f, -3.24936154e-05f, -0.00049464422f, 0.00750814239f,
                                         -0.052784536f,   -0.459120393f,    -1.15111494f,    -0.999999821f};
  static constexpr float kPowerOfTwo[] = {0.00132765365f, 0.00967556611f, 0.0555071346f,
                                          0.240221187f,   0.693146944f,   1.00000012f};
  // The tail beyond this is below 1e-9.
  constexpr float kFarthest = 6;
  const auto absolute = [](auto each) { return bit_cast<isa::Floats>(bit_cast<Words>(each) & INT32_MAX); };
  const auto times_power = [](auto fraction, auto biased) {
    return bit_cast<isa::Floats>(bit_cast<Words>(fraction) + (bit_cast<Words>(biased) << 23));
  };
  Vec magnitudes[Count], exponents[Count], biased[Count], fractions[Count];
  // With the limit first, a NaN passes through.
  NPU_UNROLL
  for (int i = 0; i < Count; ++i) magnitudes[i] = min(splat(kFarthest), map(absolute, x[i]));
  polynomials(exponents, magnitudes, kLogOfTail);
  NPU_UNROLL
  for (int i = 0; i < Count; ++i) {
    biased[i] = exponents[i] + splat(kRounder);
    exponents[i] = exponents[i] - (biased[i] - splat(kRounder));
  }
  polynomials(fractions, exponents, kPowerOfTwo);
  NPU_UNROLL
  for (int i = 0; i < Count; ++i) {
    x[i] = max(x[i], splat(0)) - magnitudes[i] * map(times_power, fractions[i], biased[i]);
  }
}

// (1 + tanh(u)) / 2 is the sigmoid of 2u.
NPU_INLINE Vec tanh_gelu(const Vec& x) {
  constexpr float kScale = -2 * 0.79788456f;
  return x / (splat(1) + exp(x * multiply_add(x * x, splat(kScale * 0.044715f), splat(kScale))));
}

NPU_INLINE void store_gelu(float* out, const float* x, int64_t width, GeluKind kind) {
  constexpr int kAtOnce = std::max(4 / kParts, 1);
  int64_t i = 0;
  for (; kind != GeluKind::kTanh && i + kAtOnce * kLanes <= width; i += kAtOnce * kLanes) {
    Vec values[kAtOnce];
    NPU_UNROLL
    for (int j = 0; j < kAtOnce; ++j) values[j] = load(x + i + j * kLanes);
    gelu(values);
    NPU_UNROLL
    for (int j = 0; j < kAtOnce; ++j) store(out + i + j * kLanes, values[j]);
  }
  for (; i < width; i += kLanes) {
    Vec values[] = {load_up_to(x + i, width - i)};
    if (kind == GeluKind::kTanh) {
      values[0] = tanh_gelu(values[0]);
    } else {
      gelu(values);
    }
    store_up_to(out + i, width - i, values[0]);
  }
}

}  // namespace npu
