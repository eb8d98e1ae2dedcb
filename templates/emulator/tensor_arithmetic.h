// How tensor cores read operands and round accumulators, for the twins of mma.sync and wgmma.
#pragma once

namespace emulator {

template <typename T>
double operand(const void* from) {
  T x;
  __builtin_memcpy(&x, from, sizeof x);
  if constexpr (gc::is_same<T, float>) return __uint_as_float(__float_as_uint(x) & 0xffffe000);
  else return gc::Wide<T>(x);
}

// A float32 sum is rounded toward zero.
template <typename Sum>
Sum rounded(double exact) {
  const Sum nearest = Sum(exact);
  if constexpr (gc::is_same<Sum, float>) {
    if (fabs(nearest) > fabs(exact) && fabs(nearest) < gc::infinity) return nextafterf(nearest, 0);
  }
  return nearest;
}

}  // namespace emulator
