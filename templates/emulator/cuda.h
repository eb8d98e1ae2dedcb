// Enough of CUDA for a C++ compiler to take the generated kernels unchanged.
#pragma once

#include <stdint.h>

#define GRAPHC_EMULATOR
#define __device__
#define __global__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __cluster_dims__(...)
#define __grid_constant__

namespace emulator {

struct Coordinates {
  unsigned x;
};

// The state of the thread that is running. fibers.cpp switches it.
struct Running {
  Coordinates thread, block;
  unsigned char* shared;
};
extern __thread Running running;

void wait_for_block();
void wait_for_cluster();
void wait_for_change(const unsigned* word);
unsigned char* shared_of(int rank);  // in the cluster
// Every lane of the warp offers a value, and gets all 32.
const uint64_t* exchange(uint64_t offered);
void* inner_buffer(void* address, int64_t nbytes);
void fail(const char* why);

// A pointer is passed as it is, and anything else by its address.
template <typename T> T* argument(void* slot, T**) { return static_cast<T*>(slot); }
template <typename T> T argument(void* slot, T*) { return *static_cast<T*>(slot); }

template <int... Slots, typename... Parameters>
void call(void (*kernel)(Parameters...), void* const* arguments) {
  kernel(argument(arguments[Slots], static_cast<Parameters*>(nullptr))...);
}

}  // namespace emulator

#define threadIdx (emulator::running.thread)
#define blockIdx (emulator::running.block)

inline void __syncthreads() { emulator::wait_for_block(); }
inline void __syncwarp() { emulator::exchange(0); }

template <typename T>
T __shfl_sync(unsigned, T x, int lane) {
  uint64_t bits = 0;
  __builtin_memcpy(&bits, &x, sizeof x);
  __builtin_memcpy(&x, emulator::exchange(bits) + (lane & 31), sizeof x);
  return x;
}

template <typename T>
T __shfl_xor_sync(unsigned mask, T x, int distance) {
  return __shfl_sync(mask, x, threadIdx.x ^ distance);
}

inline unsigned __ballot_sync(unsigned, bool vote) {
  const uint64_t* votes = emulator::exchange(vote);
  unsigned bits = 0;
  for (int lane = 0; lane < 32; ++lane) bits |= unsigned(votes[lane]) << lane;
  return bits;
}

inline int __ffs(unsigned x) { return __builtin_ffs(x); }
inline uint32_t __float_as_uint(float x) { return __builtin_bit_cast(uint32_t, x); }
inline float __uint_as_float(uint32_t bits) { return __builtin_bit_cast(float, bits); }

// Declared here, because <cmath> takes longer to compile than most kernels.
#define LIBM_1(name) float name##f(float); double name(double);
#define LIBM_2(name) float name##f(float, float); double name(double, double);
extern "C" {
LIBM_1(acos) LIBM_1(acosh) LIBM_1(asin) LIBM_1(asinh) LIBM_1(atan) LIBM_1(atanh) LIBM_1(ceil)
LIBM_1(cos) LIBM_1(cosh) LIBM_1(erf) LIBM_1(exp) LIBM_1(exp2) LIBM_1(expm1) LIBM_1(fabs) LIBM_1(floor)
LIBM_1(log) LIBM_1(log10) LIBM_1(log1p) LIBM_1(log2) LIBM_1(rint) LIBM_1(sin) LIBM_1(sinh)
LIBM_1(sqrt) LIBM_1(tan) LIBM_1(tanh) LIBM_1(trunc)
LIBM_2(atan2) LIBM_2(copysign) LIBM_2(fmod) LIBM_2(hypot) LIBM_2(nextafter) LIBM_2(pow)
float fmaf(float, float, float);
double fma(double, double, double);
}
#undef LIBM_1
#undef LIBM_2

inline float rsqrtf(float x) { return 1 / sqrtf(x); }
inline double rsqrt(double x) { return 1 / sqrt(x); }
