// multiply_k0: 71 blocks of 256 threads, with 0 bytes of shared memory.
//   a_in          float16[1001, 64]
//   b_in          float32[72]
//   multiply_out  float32[1008, 72]

#include "graphc.cuh"

// Map of 72576, 4 to a thread.
__device__ __forceinline__ void multiply_k0_fusion0(
    const int tile,
    const gc::float16* __restrict__ a_in,
    const float* __restrict__ b_in,
    float* __restrict__ multiply_out) {
  const int at = (tile * 256 + threadIdx.x) * 4;
  if (at < 72576) {
    const bool value_0 = gc::within(at / 4 % 18 - 1, 16);
    const bool value_1 = gc::within(at / 4 / 18 - 4, 1001);
    const auto a_2 = gc::load_if<4>(gc::within(at / 4 % 18 - 1, 16) && gc::within(at / 4 / 18 - 4, 1001), &a_in[at / 4 / 18 * 64 + at / 4 % 18 * 4 - 260]);
    const auto b_3 = gc::load<4>(&b_in[at / 4 % 18 * 4]);
    gc::Vector<float, 4> multiply_4;
    #pragma unroll
    for (int i = 0; i < 4; ++i) {
      multiply_4[i] = (value_0 ? (value_1 ? a_2[i] : 0.0f) : 0.0f) * b_3[i];
    }
    gc::store(&multiply_out[at], multiply_4);
  }
}

extern "C" __global__ void __launch_bounds__(256) multiply_k0(
    const gc::float16* __restrict__ a_in,
    const float* __restrict__ b_in,
    float* __restrict__ multiply_out) {
  if (!gc::wait_for_previous_kernel()) return;
  multiply_k0_fusion0(blockIdx.x, a_in, b_in, multiply_out);
}
