// cumulative_sum_k0: 8 blocks of 256 threads, with 0 bytes of shared memory.
//   a_in                float32[64, 1024]
//   cumulative_sum_out  float32[64, 1024]

#include "graphc.cuh"

// Cumulative sums of 64 rows of 1024.
__device__ __forceinline__ void cumulative_sum_k0_fusion0(
    const int tile,
    const float* __restrict__ a_in,
    float* __restrict__ cumulative_sum_out) {
  const int row = tile * 8 + threadIdx.x / 32;
  if (row >= 64) return;
  float carry = 0;
  #pragma unroll 4
  for (int first = 0; first < 1024; first += 32) {
    const int at = first + threadIdx.x % 32;
    float term = 0;
    if (at < 1024) {
      const float a_0 = a_in[row * 1024 + at];
      term = a_0;
  }
    const float total = gc::inclusive_scan<32>(term, carry);
    if (at < 1024) cumulative_sum_out[row * 1024 + at] = total;
  }
}

extern "C" __global__ void __launch_bounds__(256) cumulative_sum_k0(
    const float* __restrict__ a_in,
    float* __restrict__ cumulative_sum_out) {
  if (!gc::wait_for_previous_kernel()) return;
  cumulative_sum_k0_fusion0(blockIdx.x, a_in, cumulative_sum_out);
}
