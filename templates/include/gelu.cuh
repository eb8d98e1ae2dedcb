// GELU, its approximation, and their derivatives, in few instructions: they are often the epilogue
// that a GEMM waits for.
#pragma once

#include "math.cuh"

namespace gc {

constexpr double log2_of_e = 1.4426950408889634, peak_density = 0.3989422804014327;
constexpr double gelu_linear = 1.5957691216057308, gelu_cubic = 0.044715 * gelu_linear;

// The polynomial is a minimax fit of the tail's logarithm, and gives the tail to within 5e-8. It
// falls for ever, so x needs no bound.
GC_INLINE float normal_distribution(float x) {
  constexpr float terms[] = {1.5942236e-05f, -7.819165e-05f, -0.00038232392f, 0.0073549375f,
                             -0.05267217f,   -0.45916042f,   -1.1511093f,     -1.0f};
  float exponent = -8.766785e-07f;
#pragma unroll
  for (const float term : terms) exponent = multiply_add(exponent, fabs(x), term);
  const float tail = power_of_two(exponent);
  return x < 0 ? tail : 1 - tail;
}

GC_INLINE double normal_distribution(double x) { return 0.5 + 0.5 * erf(x * 0.7071067811865476); }

// (1 + tanh(u)) / 2 is sigmoid(2u), which does not cancel for negative x.
template <typename T>
GC_INLINE T tanh_distribution(T x) {
  const T odds = power_of_two(x * multiply_add(x * x, T(-log2_of_e * gelu_cubic), T(-log2_of_e * gelu_linear)));
  if constexpr (is_same<T, float>) return near_reciprocal(1 + odds);
  else return 1 / (1 + odds);
}

template <typename T> GC_INLINE T gelu(T x) { return x * normal_distribution(x); }
template <typename T> GC_INLINE T tanh_gelu(T x) { return x * tanh_distribution(x); }

template <typename T>
GC_INLINE T gelu_slope(T x) {
  return multiply_add(x * T(peak_density), power_of_two(x * x * T(-log2_of_e / 2)), normal_distribution(x));
}

template <typename T>
GC_INLINE T tanh_gelu_slope(T x) {
  const T share = tanh_distribution(x), rate = multiply_add(x * x, T(3 * gelu_cubic), T(gelu_linear));
  return multiply_add(x * multiply_add(-share, share, share), rate, share);
}

}  // namespace gc
