// transpose_k0: 2048 blocks of 256 threads, with 0 bytes of shared memory.
//   a_in           float32[4096, 1000]
//   transpose_out  float32[1000, 4096]

#include "graphc.cuh"

// Transposing map of 1000 x 4096.
__device__ __forceinline__ void transpose_k0_fusion0(
    const int tile,
    const float* __restrict__ a_in,
    float* __restrict__ transpose_out) {
  // Four warps lie one below the other, and two side by side.
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const int row = tile / 64 * 32 + warp % 4 * 8 + lane / 4;
  const int first = tile % 64 * 64 + (warp / 4 * 4 + lane % 4) * 4;
  if (row >= 1000) return;
  #pragma unroll
  for (int step = 0; step < 2; ++step) {
    const int at = first + step * 32;
    gc::Vector<float, 4> here_1;
    #pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float a_0 = a_in[at * 1000 + i * 1000 + row];
      here_1[i] = a_0;
    }
    gc::store(&transpose_out[row * 4096 + at], here_1);
  }
}

extern "C" __global__ void __launch_bounds__(256) transpose_k0(
    const float* __restrict__ a_in,
    float* __restrict__ transpose_out) {
  if (!gc::wait_for_previous_kernel()) return;
  transpose_k0_fusion0(blockIdx.x, a_in, transpose_out);
}
