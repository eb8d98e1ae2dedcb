// The elementwise functions, with NumPy's meaning at every edge.
#pragma once

#include "types.cuh"

namespace gc {

#define GC_FROM_LIBM(name)                                \
  GC_INLINE float name(float x) { return ::name##f(x); } \
  GC_INLINE double name(double x) { return ::name(x); }
#define GC_BINARY_FROM_LIBM(name)                                     \
  GC_INLINE float name(float a, float b) { return ::name##f(a, b); } \
  GC_INLINE double name(double a, double b) { return ::name(a, b); }

GC_FROM_LIBM(acos) GC_FROM_LIBM(acosh) GC_FROM_LIBM(asin) GC_FROM_LIBM(asinh) GC_FROM_LIBM(atan)
GC_FROM_LIBM(atanh) GC_FROM_LIBM(ceil) GC_FROM_LIBM(cos) GC_FROM_LIBM(cosh) GC_FROM_LIBM(erf)
GC_FROM_LIBM(exp) GC_FROM_LIBM(expm1) GC_FROM_LIBM(fabs) GC_FROM_LIBM(floor) GC_FROM_LIBM(log)
GC_FROM_LIBM(log10) GC_FROM_LIBM(log1p) GC_FROM_LIBM(log2) GC_FROM_LIBM(rint) GC_FROM_LIBM(rsqrt)
GC_FROM_LIBM(sin) GC_FROM_LIBM(sinh) GC_FROM_LIBM(sqrt) GC_FROM_LIBM(tan) GC_FROM_LIBM(tanh)
GC_FROM_LIBM(trunc) GC_FROM_LIBM(lgamma)
GC_BINARY_FROM_LIBM(atan2) GC_BINARY_FROM_LIBM(copysign) GC_BINARY_FROM_LIBM(fmod)
GC_BINARY_FROM_LIBM(pow)

#undef GC_FROM_LIBM
#undef GC_BINARY_FROM_LIBM

// Integers wrap around. C++ promises that only of unsigned ones.
template <typename T>
GC_INLINE auto wrapping(T x) {
  if constexpr (is_float<T>) return x;
  else if constexpr (sizeof(T) == 8) return uint64_t(x);
  else return uint32_t(x);
}

template <typename T> GC_INLINE T add(T a, T b) { return T(wrapping(a) + wrapping(b)); }
template <typename T> GC_INLINE T subtract(T a, T b) { return T(wrapping(a) - wrapping(b)); }
template <typename T> GC_INLINE T multiply(T a, T b) { return T(wrapping(a) * wrapping(b)); }
template <typename T> GC_INLINE T negative(T x) { return T(-wrapping(x)); }
template <typename T> GC_INLINE T square(T x) { return multiply(x, x); }
template <typename T> GC_INLINE T reciprocal(T x) { return 1 / x; }

GC_INLINE float multiply_add(float a, float b, float c) { return ::fmaf(a, b, c); }
GC_INLINE double multiply_add(double a, double b, double c) { return ::fma(a, b, c); }
template <typename T> GC_INLINE T multiply_add(T a, T b, T c) { return add(multiply(a, b), c); }

// A NaN wins.
template <typename T> GC_INLINE T maximum(T a, T b) { return a > b || a != a ? a : b; }
template <typename T> GC_INLINE T minimum(T a, T b) { return a < b || a != a ? a : b; }
template <typename T> GC_INLINE T relu(T x) { return maximum(x, T(0)); }
template <typename T> GC_INLINE T sign(T x) { return x != x ? x : T((x > T(0)) - (T(0) > x)); }

template <typename T>
GC_INLINE T abs(T x) {
  if constexpr (is_float<T>) return fabs(x);
  else return T(0) > x ? negative(x) : x;
}

// An integer is whole already.
template <typename T> GC_INLINE T ceil(T x) { return x; }
template <typename T> GC_INLINE T floor(T x) { return x; }
template <typename T> GC_INLINE T trunc(T x) { return x; }
template <typename T> GC_INLINE T rint(T x) { return x; }
template <typename T> GC_INLINE T round(T x) { return rint(x); }

template <typename T> GC_INLINE bool isnan(T x) { return x != x; }
template <typename T> GC_INLINE bool isinf(T x) { return fabs(x) == infinity; }
template <typename T> GC_INLINE bool isfinite(T x) { return fabs(x) < infinity; }
template <typename T> GC_INLINE bool signbit(T x) { return copysign(T(1), x) < 0; }

// The library's rounding error would turn the largest finite numbers into infinity.
template <typename T>
GC_INLINE T hypot(T a, T b) {
  const T large = maximum(fabs(a), fabs(b)), small = minimum(fabs(a), fabs(b));
  if (small < large * T(0x1p-30)) return large;
  if constexpr (is_same<T, float>) return ::hypotf(a, b);
  else return ::hypot(a, b);
}

GC_INLINE double power_of_two(double x) { return ::exp2(x); }

// The quarters keep a subnormal result from being flushed to zero.
GC_INLINE float sigmoid(float x) { return 0.25f * near_reciprocal(multiply_add(exp(-x), 0.25f, 0.25f)); }
GC_INLINE double sigmoid(double x) { return 1 / (1 + exp(-x)); }

template <typename T>
GC_INLINE T logaddexp(T a, T b) {
  // Equal infinities have no difference.
  return maximum(a, b) + log1p(exp(a == b ? T(0) : -fabs(a - b)));
}

// The remainder takes the divisor's sign, and the quotient rounds down. For integers, x / 0 is 0.
template <typename T>
GC_INLINE T remainder(T a, T b) {
  if constexpr (is_float<T>) {
    const T rest = fmod(a, b);
    return rest == 0 ? copysign(T(0), b) : (rest < 0) != (b < 0) ? rest + b : rest;
  } else {
    const T rest = b == 0 || int64_t(b) == -1 ? 0 : a % b;
    return rest != 0 && (T(0) > rest) != (T(0) > b) ? T(rest + b) : rest;
  }
}

template <typename T>
GC_INLINE T floor_divide(T a, T b) {
  if constexpr (is_float<T>) {
    if (b == 0) return a / b;
    // floor(a / b) is wrong where the division rounds up to a whole number, as in 1 // 0.1.
    const T rest = fmod(a, b);
    const T quotient = (a - rest) / b - T(rest != 0 && (rest < 0) != (b < 0));
    if (quotient == 0) return copysign(T(0), a / b);
    return floor(quotient) + T(quotient - floor(quotient) > T(0.5));
  } else {
    if (b == 0 || int64_t(b) == -1) return multiply(a, b);
    return T(a / b - (a % b != 0 && (T(0) > a) != (T(0) > b)));
  }
}

// A negative power of an integer is truncated.
template <typename T>
GC_INLINE T pow(T base, T exponent) {
  if (T(0) > exponent) return abs(base) != 1 ? T(0) : exponent & 1 ? base : T(1);
  T result = 1;
  for (; exponent != 0; exponent >>= 1, base = square(base)) {
    if (exponent & 1) result = multiply(result, base);
  }
  return result;
}

template <typename T>
GC_INLINE Wide<T> nextafter(Wide<T> from, Wide<T> toward) {
  if constexpr (is_same<T, float>) {
    return ::nextafterf(from, toward);
  } else if constexpr (is_same<T, double>) {
    return ::nextafter(from, toward);
  } else {
    from = cast<T>(from), toward = cast<T>(toward);
    if (from != from || toward != toward) return nan;
    if (from == toward) return toward;
    T next = from == 0 ? copysign(0.0f, toward) : from;
    next.bits += from == 0 || (toward > from) == (from > 0) ? 1 : -1;
    return float(next);
  }
}

GC_INLINE bool logical_and(bool a, bool b) { return a && b; }
GC_INLINE bool logical_or(bool a, bool b) { return a || b; }

template <typename T> GC_INLINE T bitwise_and(T a, T b) { return T(a & b); }
template <typename T> GC_INLINE T bitwise_or(T a, T b) { return T(a | b); }
template <typename T> GC_INLINE T bitwise_xor(T a, T b) { return T(a ^ b); }
template <typename T> GC_INLINE T bitwise_invert(T x) { return T(~x); }
GC_INLINE bool bitwise_invert(bool x) { return !x; }

// A shift by the width or more, or by a negative count, shifts everything out.
template <typename T>
GC_INLINE T bitwise_left_shift(T x, T count) {
  return uint64_t(count) < 8 * sizeof(T) ? T(wrapping(x) << count) : T(0);
}

template <typename T>
GC_INLINE T bitwise_right_shift(T x, T count) {
  return uint64_t(count) < 8 * sizeof(T) ? T(x >> count) : T(-(T(0) > x));
}

}  // namespace gc
