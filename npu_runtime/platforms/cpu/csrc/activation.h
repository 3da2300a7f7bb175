// The activations of MLPs, which a matmul may apply itself.
#pragma once

#include "kernels.h"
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

// x times the normal distribution function. Its tail is formula 7.1.26 of Abramowitz and Stegun, which is
// within 1e-7 of the exact one.
NPU_INLINE Vec gelu(const Vec& x) {
  const Vec magnitude = max(x, splat(0) - x);
  const Vec t = splat(1) / multiply_add(magnitude, splat(0.3275911f * 0.70710678f), splat(1));
  Vec series = splat(1.061405429f / 2);
  NPU_UNROLL
  for (float term : {-1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f}) {
    series = multiply_add(series, t, splat(term / 2));
  }
  const Vec tail = series * t * exp(x * x * splat(-0.5f));
  return max(x, splat(0)) - magnitude * tail;
}

// (1 + tanh(u)) / 2 is the sigmoid of 2u.
NPU_INLINE Vec tanh_gelu(const Vec& x) {
  constexpr float kScale = -2 * 0.79788456f;
  return x / (splat(1) + exp(x * multiply_add(x * x, splat(kScale * 0.044715f), splat(kScale))));
}

NPU_INLINE void store_gelu(float* out, const float* x, int64_t width, GeluKind kind) {
  for (int64_t i = 0; i < width; i += kLanes) {
    const Vec inputs = load_up_to(x + i, width - i);
    store_up_to(out + i, width - i, kind == GeluKind::kTanh ? tanh_gelu(inputs) : gelu(inputs));
  }
}

}  // namespace npu
