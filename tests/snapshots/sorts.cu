// top_k_k0: 32 blocks of 256 threads, with 8488 bytes of shared memory.
//   c_in       float32[128256]
//   top_k_out  int64[1600]

#include "graphc.cuh"
#include "sort/tile_sort.cuh"

// The least 50 in each tile of 128256 keys.
__device__ __forceinline__ void top_k_k0_fusion0(
    const int tile,
    const float* __restrict__ c_in,
    int64_t* __restrict__ top_k_out) {
  const int list = tile / 32;
  const auto key = [&](const int at) {
    gc::Vector<int64_t, 1> values;
    const float c_0 = c_in[at];
    const int bitcast_1 = gc::bit_cast<int>(c_0);
    const int bitwise_right_shift_2 = gc::bitwise_right_shift(bitcast_1, 31);
    const int bitwise_xor_3 = gc::bitwise_xor(gc::bitwise_and(bitcast_1, 2147483647), bitwise_right_shift_2);
    const int where_4 = gc::isnan(c_0) ? 2143289344 : gc::subtract(bitwise_xor_3, bitwise_right_shift_2);
    const int add_5 = gc::add(gc::bitwise_invert(gc::bitwise_right_shift(where_4, 0)), 0);
    const int64_t bitwise_left_shift_6 = gc::bitwise_left_shift(gc::cast<int64_t>(add_5), int64_t(32));
    const int64_t add_7 = gc::add(gc::multiply(int64_t(at), int64_t(2)), gc::cast<int64_t>(gc::negative(bitwise_right_shift_2)));
    values[0] = gc::bitwise_or(bitwise_left_shift_6, add_7);
  return values;
  };
  static_assert(sizeof(gc::Selection<16, 50>) == 8488);
  gc::select_least<128256, /*Keep=*/50>(top_k_out + list * 1600, key, tile % 32);
}

extern "C" __global__ void __launch_bounds__(256) top_k_k0(
    const float* __restrict__ c_in,
    int64_t* __restrict__ top_k_out) {
  if (!gc::wait_for_previous_kernel()) return;
  top_k_k0_fusion0(blockIdx.x, c_in, top_k_out);
}

// top_k_k1: 1 block of 256 threads, with 4888 bytes of shared memory.
//   top_k_in   int64[1600]
//   top_k_out  int64[50]

#include "graphc.cuh"
#include "sort/tile_sort.cuh"

// The least 50 in each tile of 1600 keys.
__device__ __forceinline__ void top_k_k1_fusion0(
    const int tile,
    const int64_t* __restrict__ top_k_in,
    int64_t* __restrict__ top_k_out) {
  const int list = tile / 1;
  const auto key = [&](const int at) {
    gc::Vector<int64_t, 1> values;
    const int64_t top_k_0 = top_k_in[at];
    values[0] = top_k_0;
  return values;
  };
  static_assert(sizeof(gc::Selection<7, 50>) == 4888);
  gc::select_least<1600, /*Keep=*/50>(top_k_out + list * 50, key, tile % 1);
}

extern "C" __global__ void __launch_bounds__(256) top_k_k1(
    const int64_t* __restrict__ top_k_in,
    int64_t* __restrict__ top_k_out) {
  if (!gc::wait_for_previous_kernel()) return;
  top_k_k1_fusion0(blockIdx.x, top_k_in, top_k_out);
}

// top_k_k2: 1 block of 256 threads, with 0 bytes of shared memory.
//   top_k_in    int64[50]
//   top_k_out   float32[50]
//   top_k2_out  int64[50]

#include "graphc.cuh"

// Map of 50, 1 to a thread.
__device__ __forceinline__ void top_k_k2_fusion0(
    const int tile,
    const int64_t* __restrict__ top_k_in,
    float* __restrict__ top_k_out,
    int64_t* __restrict__ top_k2_out) {
  const int at = tile * 256 + threadIdx.x;
  if (at < 50) {
    const int64_t top_k_0 = top_k_in[at];
    const int astype_1 = gc::cast<int>(gc::bitwise_right_shift(top_k_0, int64_t(32)));
    const int bitwise_left_shift_2 = gc::bitwise_left_shift(gc::abs(gc::bitwise_invert(astype_1)), 0);
    const int bitwise_or_3 = gc::bitwise_or(bitwise_left_shift_2, gc::bitwise_left_shift(gc::cast<int>(top_k_0), 31));
    const int64_t bitwise_right_shift_4 = gc::bitwise_right_shift(gc::bitwise_and(top_k_0, int64_t(4294967295)), int64_t(1));
    top_k_out[at] = gc::bit_cast<float>(bitwise_or_3);
    top_k2_out[at] = bitwise_right_shift_4;
  }
}

extern "C" __global__ void __launch_bounds__(256) top_k_k2(
    const int64_t* __restrict__ top_k_in,
    float* __restrict__ top_k_out,
    int64_t* __restrict__ top_k2_out) {
  if (!gc::wait_for_previous_kernel()) return;
  top_k_k2_fusion0(blockIdx.x, top_k_in, top_k_out, top_k2_out);
}

// argsort_k3: 4096 blocks of 256 threads, with 1024 bytes of shared memory.
//   a_in         int16[16777216]
//   argsort_out  int32[4096, 256]

#include "graphc.cuh"
#include "sort/radix_sort.cuh"

// Digit counts of 16777216 keys, by bits 0 to 7.
__device__ __forceinline__ void argsort_k3_fusion0(
    const int tile,
    const int16_t* __restrict__ a_in,
    int* __restrict__ argsort_out) {
  [[maybe_unused]] const int list = tile / 4096;
  const auto key = [&](const int at) {
    gc::Vector<int64_t, 1> values;
    const int16_t a_0 = a_in[at];
    const int64_t bitwise_left_shift_1 = gc::bitwise_left_shift(gc::cast<int64_t>(gc::add(gc::cast<int>(a_0), 32768)), int64_t(32));
    const int64_t add_2 = gc::add(gc::multiply(int64_t(at), int64_t(2)), int64_t(0));
    values[0] = gc::bitwise_or(bitwise_left_shift_1, add_2);
  return values;
  };
  gc::count_digits</*Shift=*/0, 16777216>(argsort_out + tile * gc::digits, key, tile % 4096);
}

extern "C" __global__ void __launch_bounds__(256, 3) argsort_k3(
    const int16_t* __restrict__ a_in,
    int* __restrict__ argsort_out) {
  if (!gc::wait_for_previous_kernel()) return;
  argsort_k3_fusion0(blockIdx.x, a_in, argsort_out);
}

// argsort_k4: 64 blocks of 256 threads, with 0 bytes of shared memory.
//   argsort_in   int32[4096, 256]
//   argsort_out  int32[1, 64, 64, 256]

#include "graphc.cuh"

// Cumulative sums of 16384 rows of 64.
__device__ __forceinline__ void argsort_k4_fusion0(
    const int tile,
    const int* __restrict__ argsort_in,
    int* __restrict__ argsort_out) {
  const int row = tile * 256 + threadIdx.x / 1;
  if (row >= 16384) return;
  int carry = 0;
  #pragma unroll 16
  for (int first = 0; first < 64; first += 1) {
    const int at = first + threadIdx.x % 1;
    int term = 0;
    if (at < 64) {
      const int argsort_0 = argsort_in[row / 256 * 16384 + at * 256 + row % 256];
      term = argsort_0;
  }
    const int total = gc::inclusive_scan<1>(term, carry);
    if (at < 64) argsort_out[row / 256 * 16384 + at * 256 + row % 256] = total;
  }
}

extern "C" __global__ void __launch_bounds__(256) argsort_k4(
    const int* __restrict__ argsort_in,
    int* __restrict__ argsort_out) {
  if (!gc::wait_for_previous_kernel()) return;
  argsort_k4_fusion0(blockIdx.x, argsort_in, argsort_out);
}

// argsort_k5: 1 block of 256 threads, with 0 bytes of shared memory.
//   argsort_in   int32[1, 64, 64, 256]
//   argsort_out  int32[1, 64, 1, 256]

#include "graphc.cuh"

// Cumulative sums of 256 rows of 64.
__device__ __forceinline__ void argsort_k5_fusion0(
    const int tile,
    const int* __restrict__ argsort_in,
    int* __restrict__ argsort_out) {
  const int row = tile * 256 + threadIdx.x / 1;
  if (row >= 256) return;
  int carry = 0;
  #pragma unroll 16
  for (int first = 0; first < 64; first += 1) {
    const int at = first + threadIdx.x % 1;
    int term = 0;
    if (at < 64) {
      const int argsort_0 = argsort_in[at * 16384 + row + 16128];
      term = argsort_0;
  }
    const int total = gc::inclusive_scan<1>(term, carry);
    if (at < 64) argsort_out[at * 256 + row] = total;
  }
}

extern "C" __global__ void __launch_bounds__(256) argsort_k5(
    const int* __restrict__ argsort_in,
    int* __restrict__ argsort_out) {
  if (!gc::wait_for_previous_kernel()) return;
  argsort_k5_fusion0(blockIdx.x, argsort_in, argsort_out);
}

// argsort_k6: 16 blocks of 256 threads, with 0 bytes of shared memory.
//   argsort_in   int32[1, 64, 64, 256]
//   argsort2_in  int32[1, 64, 1, 256]
//   argsort_out  int32[1, 64, 1, 256]

#include "graphc.cuh"

// Map of 16384, 4 to a thread.
__device__ __forceinline__ void argsort_k6_fusion0(
    const int tile,
    const int* __restrict__ argsort_in,
    const int* __restrict__ argsort2_in,
    int* __restrict__ argsort_out) {
  const int at = (tile * 256 + threadIdx.x) * 4;
  const auto argsort_0 = gc::load<4>(&argsort2_in[at]);
  const auto argsort_1 = gc::load<4>(&argsort_in[at / 4 / 64 * 16384 + at / 4 % 64 * 4 + 16128]);
  gc::Vector<int, 4> subtract_2;
  #pragma unroll
  for (int i = 0; i < 4; ++i) {
    subtract_2[i] = gc::subtract(argsort_0[i], argsort_1[i]);
  }
  gc::store(&argsort_out[at], subtract_2);
}

extern "C" __global__ void __launch_bounds__(256) argsort_k6(
    const int* __restrict__ argsort_in,
    const int* __restrict__ argsort2_in,
    int* __restrict__ argsort_out) {
  if (!gc::wait_for_previous_kernel()) return;
  argsort_k6_fusion0(blockIdx.x, argsort_in, argsort2_in, argsort_out);
}

// argsort_k7: 4096 blocks of 256 threads, with 42016 bytes of shared memory.
//   a_in         int16[16777216]
//   argsort_in   int32[4096, 256]
//   argsort2_in  int32[1, 64, 64, 256]
//   argsort3_in  int32[1, 64, 1, 256]
//   argsort4_in  int32[1, 64, 1, 256]
//   argsort_out  int64[16777216]

#include "graphc.cuh"
#include "sort/radix_sort.cuh"

// Radix pass of 16777216 keys, by bits 0 to 7.
__device__ __forceinline__ void argsort_k7_fusion0(
    const int tile,
    const int16_t* __restrict__ a_in,
    const int* __restrict__ argsort_in,
    const int* __restrict__ argsort2_in,
    const int* __restrict__ argsort3_in,
    const int* __restrict__ argsort4_in,
    int64_t* __restrict__ argsort_out) {
  [[maybe_unused]] const int list = tile / 4096;
  const auto key = [&](const int at) {
    gc::Vector<int64_t, 1> values;
    const int16_t a_0 = a_in[at];
    const int64_t bitwise_left_shift_1 = gc::bitwise_left_shift(gc::cast<int64_t>(gc::add(gc::cast<int>(a_0), 32768)), int64_t(32));
    const int64_t add_2 = gc::add(gc::multiply(int64_t(at), int64_t(2)), int64_t(0));
    values[0] = gc::bitwise_or(bitwise_left_shift_1, add_2);
  return values;
  };
  const auto before = [&](const int at) {
    gc::Vector<int, 1> values;
    const int argsort_0 = argsort4_in[tile / 64 * 256 + at];
    const int argsort_1 = argsort2_in[tile * 256 + at];
    const int argsort_2 = argsort_in[tile * 256 + at];
    values[0] = gc::subtract(gc::add(argsort_0, argsort_1), argsort_2);
  return values;
  };
  const auto total = [&](const int at) {
    gc::Vector<int, 1> values;
    const int argsort_0 = argsort3_in[at + 16128];
    values[0] = argsort_0;
  return values;
  };
  static_assert(sizeof(gc::DigitRanking<gc::tile_keys / 256>) == 42016);
  gc::radix_pass</*Shift=*/0, 16777216>(argsort_out + list * 16777216, key, tile % 4096, before(threadIdx.x)[0], total(threadIdx.x)[0]);
}

extern "C" __global__ void __launch_bounds__(256, 3) argsort_k7(
    const int16_t* __restrict__ a_in,
    const int* __restrict__ argsort_in,
    const int* __restrict__ argsort2_in,
    const int* __restrict__ argsort3_in,
    const int* __restrict__ argsort4_in,
    int64_t* __restrict__ argsort_out) {
  if (!gc::wait_for_previous_kernel()) return;
  argsort_k7_fusion0(blockIdx.x, a_in, argsort_in, argsort2_in, argsort3_in, argsort4_in,
      argsort_out);
}

// argsort_k8: 4096 blocks of 256 threads, with 1024 bytes of shared memory.
//   argsort_in   int64[16777216]
//   argsort_out  int32[4096, 256]

#include "graphc.cuh"
#include "sort/radix_sort.cuh"

// Digit counts of 16777216 keys, by bits 8 to 15.
__device__ __forceinline__ void argsort_k8_fusion0(
    const int tile,
    const int64_t* __restrict__ argsort_in,
    int* __restrict__ argsort_out) {
  [[maybe_unused]] const int list = tile / 4096;
  const auto key = [&](const int at) {
    gc::Vector<int64_t, 1> values;
    const int64_t argsort_0 = argsort_in[at];
    values[0] = argsort_0;
  return values;
  };
  gc::count_digits</*Shift=*/8, 16777216>(argsort_out + tile * gc::digits, key, tile % 4096);
}

extern "C" __global__ void __launch_bounds__(256, 3) argsort_k8(
    const int64_t* __restrict__ argsort_in,
    int* __restrict__ argsort_out) {
  if (!gc::wait_for_previous_kernel()) return;
  argsort_k8_fusion0(blockIdx.x, argsort_in, argsort_out);
}

// argsort_k9: 4096 blocks of 256 threads, with 42016 bytes of shared memory.
//   argsort_in   int64[16777216]
//   argsort2_in  int32[4096, 256]
//   argsort3_in  int32[1, 64, 64, 256]
//   argsort4_in  int32[1, 64, 1, 256]
//   argsort5_in  int32[1, 64, 1, 256]
//   argsort_out  int64[16777216]

#include "graphc.cuh"
#include "sort/radix_sort.cuh"

// Radix pass of 16777216 keys, by bits 8 to 15.
__device__ __forceinline__ void argsort_k9_fusion0(
    const int tile,
    const int64_t* __restrict__ argsort_in,
    const int* __restrict__ argsort2_in,
    const int* __restrict__ argsort3_in,
    const int* __restrict__ argsort4_in,
    const int* __restrict__ argsort5_in,
    int64_t* __restrict__ argsort_out) {
  [[maybe_unused]] const int list = tile / 4096;
  const auto key = [&](const int at) {
    gc::Vector<int64_t, 1> values;
    const int64_t argsort_0 = argsort_in[at];
    values[0] = argsort_0;
  return values;
  };
  const auto before = [&](const int at) {
    gc::Vector<int, 1> values;
    const int argsort_0 = argsort5_in[tile / 64 * 256 + at];
    const int argsort_1 = argsort3_in[tile * 256 + at];
    const int argsort_2 = argsort2_in[tile * 256 + at];
    values[0] = gc::subtract(gc::add(argsort_0, argsort_1), argsort_2);
  return values;
  };
  const auto total = [&](const int at) {
    gc::Vector<int, 1> values;
    const int argsort_0 = argsort4_in[at + 16128];
    values[0] = argsort_0;
  return values;
  };
  static_assert(sizeof(gc::DigitRanking<gc::tile_keys / 256>) == 42016);
  gc::radix_pass</*Shift=*/8, 16777216>(argsort_out + list * 16777216, key, tile % 4096, before(threadIdx.x)[0], total(threadIdx.x)[0]);
}

extern "C" __global__ void __launch_bounds__(256, 3) argsort_k9(
    const int64_t* __restrict__ argsort_in,
    const int* __restrict__ argsort2_in,
    const int* __restrict__ argsort3_in,
    const int* __restrict__ argsort4_in,
    const int* __restrict__ argsort5_in,
    int64_t* __restrict__ argsort_out) {
  if (!gc::wait_for_previous_kernel()) return;
  argsort_k9_fusion0(blockIdx.x, argsort_in, argsort2_in, argsort3_in, argsort4_in,
      argsort5_in, argsort_out);
}

// argsort_k10: 32768 blocks of 256 threads, with 0 bytes of shared memory.
//   argsort_in   int64[16777216]
//   argsort_out  int64[16777216]

#include "graphc.cuh"

// Map of 16777216, 2 to a thread.
__device__ __forceinline__ void argsort_k10_fusion0(
    const int tile,
    const int64_t* __restrict__ argsort_in,
    int64_t* __restrict__ argsort_out) {
  const int at = (tile * 256 + threadIdx.x) * 2;
  const auto argsort_0 = gc::load<2>(&argsort_in[at]);
  gc::Vector<int64_t, 2> bitwise_right_shift_2;
  #pragma unroll
  for (int i = 0; i < 2; ++i) {
    const int64_t bitwise_right_shift_1 = gc::bitwise_right_shift(gc::bitwise_and(argsort_0[i], int64_t(4294967295)), int64_t(1));
    bitwise_right_shift_2[i] = bitwise_right_shift_1;
  }
  gc::store(&argsort_out[at], bitwise_right_shift_2);
}

extern "C" __global__ void __launch_bounds__(256) argsort_k10(
    const int64_t* __restrict__ argsort_in,
    int64_t* __restrict__ argsort_out) {
  if (!gc::wait_for_previous_kernel()) return;
  argsort_k10_fusion0(blockIdx.x, argsort_in, argsort_out);
}

// sort_k11: 512 blocks of 256 threads, with 42016 bytes of shared memory.
//   b_in      float32[512, 4096]
//   sort_out  int64[512, 4096]

#include "graphc.cuh"
#include "sort/tile_sort.cuh"

// Radix sort of 512 lists of 4096 keys.
__device__ __forceinline__ void sort_k11_fusion0(
    const int tile,
    const float* __restrict__ b_in,
    int64_t* __restrict__ sort_out) {
  const int list = tile / 1;
  const auto key = [&](const int at) {
    gc::Vector<int64_t, 1> values;
    const float b_0 = b_in[list * 4096 + at];
    const int bitcast_1 = gc::bit_cast<int>(b_0);
    const int bitwise_right_shift_2 = gc::bitwise_right_shift(bitcast_1, 31);
    const int bitwise_xor_3 = gc::bitwise_xor(gc::bitwise_and(bitcast_1, 2147483647), bitwise_right_shift_2);
    const int where_4 = gc::isnan(b_0) ? 2143289344 : gc::subtract(bitwise_xor_3, bitwise_right_shift_2);
    const int64_t astype_5 = gc::cast<int64_t>(gc::add(gc::bitwise_right_shift(where_4, 0), 0));
    const int64_t add_6 = gc::add(gc::multiply(int64_t(at), int64_t(2)), gc::cast<int64_t>(gc::negative(bitwise_right_shift_2)));
    const int64_t bitwise_or_7 = gc::bitwise_or(gc::bitwise_left_shift(astype_5, int64_t(32)), add_6);
    values[0] = bitwise_or_7;
  return values;
  };
  static_assert(sizeof(gc::DigitRanking<16>) == 42016);
  gc::tile_radix_sort<4096, /*Bits=*/32>(sort_out + list * 4096, key);
}

extern "C" __global__ void __launch_bounds__(256, 3) sort_k11(
    const float* __restrict__ b_in,
    int64_t* __restrict__ sort_out) {
  if (!gc::wait_for_previous_kernel()) return;
  sort_k11_fusion0(blockIdx.x, b_in, sort_out);
}

// sort_k12: 4096 blocks of 256 threads, with 0 bytes of shared memory.
//   sort_in   int64[512, 4096]
//   sort_out  float32[512, 4096]

#include "graphc.cuh"

// Map of 2097152, 2 to a thread.
__device__ __forceinline__ void sort_k12_fusion0(
    const int tile,
    const int64_t* __restrict__ sort_in,
    float* __restrict__ sort_out) {
  const int at = (tile * 256 + threadIdx.x) * 2;
  const auto sort_0 = gc::load<2>(&sort_in[at]);
  gc::Vector<float, 2> bitcast_3;
  #pragma unroll
  for (int i = 0; i < 2; ++i) {
    const int astype_1 = gc::cast<int>(gc::bitwise_right_shift(sort_0[i], int64_t(32)));
    const int bitwise_or_2 = gc::bitwise_or(gc::bitwise_left_shift(gc::abs(astype_1), 0), gc::bitwise_left_shift(gc::cast<int>(sort_0[i]), 31));
    bitcast_3[i] = gc::bit_cast<float>(bitwise_or_2);
  }
  gc::store(&sort_out[at], bitcast_3);
}

extern "C" __global__ void __launch_bounds__(256) sort_k12(
    const int64_t* __restrict__ sort_in,
    float* __restrict__ sort_out) {
  if (!gc::wait_for_previous_kernel()) return;
  sort_k12_fusion0(blockIdx.x, sort_in, sort_out);
}
