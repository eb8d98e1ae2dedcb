// 3xTF32: a float32 GEMM from three TF32 ones. With x = high(x) + low(x), where each part has 11 bits,
// a b = high(a) high(b) + high(a) low(b) + low(a) high(b), less a low(a) low(b) that is within 2^-22 of it.
//
// Tensor cores round their accumulators toward zero, so the high term leaves them after every step and
// is added up outside. The two corrections are a thousand times smaller, and can stay.
#pragma once

#include "math.cuh"

namespace gc {

// Keeps the low parts of tiny numbers from underflowing. More could make a correction overflow.
constexpr float low_scale = 1024;

// The high part is finite if x is, and zero only if x is, so that the high term alone has the right
// infinities and NaNs.
GC_INLINE float tf32_high(float x) {
  const uint32_t bits = __float_as_uint(x), rounded = ((bits & 0x7fffffff) + 0x1000) & 0xffffe000;
  const uint32_t magnitude = minimum(maximum(rounded, 0x2000u), 0x7f7fe000u);
  return x != x ? nan : x == 0 || isinf(x) ? x : __uint_as_float(bits & 0x80000000 | magnitude);
}

// The low part is rounded at twice its size, where the largest floats' cannot round up to an overflow.
GC_INLINE float tf32_low(float x, float high) {
  return isfinite(x) ? tf32_high((x - high) * (2 * low_scale)) / 2 : 0;
}

// For 3xFP16 (kernels/gemm/float16.py): the power of two of which x is at least 2^14, and under 2^15.
GC_INLINE float float16_unit(float x) { return __uint_as_float(maximum(__float_as_uint(x) >> 23 & 0xff, 15u) - 14 << 23); }

// A split for inner loops. It truncates the high part, which doubles the error.
GC_INLINE float truncated_high(float x) { return __uint_as_float(__float_as_uint(x) & 0xffffe000); }

// Tensor cores ignore the bits below TF32's, so adding half a unit rounds. A NaN's low part is zero.
GC_INLINE float rounded_low(float x, float high) { return __uint_as_float(__float_as_uint((x - high) * low_scale) + 0x1000); }

// This rounds up only where nothing carries, so the parts of the largest floats do not add up to an overflow.
GC_INLINE float bounded_low(float x, float high) {
  const uint32_t bits = __float_as_uint((x - high) * low_scale);
  return __uint_as_float(bits | bits << 1 & 0x2000);
}

// An infinity makes nonsense of the correction, and needs none.
GC_INLINE float add_correction(float high_sum, float correction) {
  return isfinite(correction) ? multiply_add(correction, 1 / low_scale, high_sum) : high_sum;
}

}  // namespace gc
