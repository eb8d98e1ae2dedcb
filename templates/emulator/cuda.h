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

inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __ffs(unsigned x) { return __builtin_ffs(x); }
inline uint32_t __float_as_uint(float x) { return __builtin_bit_cast(uint32_t, x); }
inline float __uint_as_float(uint32_t bits) { return __builtin_bit_cast(float, bits); }

#define GC_LIBM extern "C"
#include "libm.cuh"

inline float rsqrtf(float x) { return 1 / sqrtf(x); }
inline double rsqrt(double x) { return 1 / sqrt(x); }
