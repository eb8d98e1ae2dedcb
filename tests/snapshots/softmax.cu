// softmax_k0: 16384 blocks of 256 threads, with 64 bytes of shared memory.
//   x_in         bfloat16[32768, 4096]
//   softmax_out  bfloat16[32768, 4096]

#include "graphc.cuh"

// 32768 rows of 4096, 128 threads to each.
__device__ __forceinline__ void softmax_k0_fusion0(
    const int tile,
    const gc::bfloat16* __restrict__ x_in,
    gc::bfloat16* __restrict__ softmax_out) {
  const gc::ThreadGroup</*Lanes=*/128, /*Stride=*/1> group = {};
  const int lane = group.lane();
  [[maybe_unused]] const int row = tile * 2 + group.index();

  float x_0_kept[4][8];
  float max0 = -gc::infinity;
  #pragma unroll
  for (int step = 0; step < 4; ++step) {
    [[maybe_unused]] const int at = step * 1024 + lane * 8;
    const auto x_0 = gc::load<8>(&x_in[row * 4096 + at]);
    #pragma unroll
    for (int i = 0; i < 8; ++i) {
      max0 = gc::maximum(max0, x_0[i]);
      x_0_kept[step][i] = x_0[i];
    }
  }
  static_assert(group.shared_bytes<256, decltype(max0)> <= 64);
  group.all_reduce(max0, [](auto a, auto b) { return gc::maximum(a, b); });

  float exp_1_kept[4][8];
  float sum1 = 0.0f;
  #pragma unroll
  for (int step = 0; step < 4; ++step) {
    [[maybe_unused]] const int at = step * 1024 + lane * 8;
    #pragma unroll
    for (int i = 0; i < 8; ++i) {
      const float exp_1 = gc::exp(x_0_kept[step][i] - max0);
      sum1 = gc::add(sum1, exp_1);
      exp_1_kept[step][i] = exp_1;
    }
  }
  static_assert(group.shared_bytes<256, decltype(sum1)> <= 64);
  group.all_reduce(sum1, [](auto a, auto b) { return gc::add(a, b); });

  const float divide_2 = 1.0f / sum1;
  #pragma unroll
  for (int step = 0; step < 4; ++step) {
    [[maybe_unused]] const int at = step * 1024 + lane * 8;
    gc::Vector<float, 8> astype_3;
    #pragma unroll
    for (int i = 0; i < 8; ++i) {
      astype_3[i] = exp_1_kept[step][i] * divide_2;
    }
    gc::store(&softmax_out[row * 4096 + at], astype_3);
  }
}

extern "C" __global__ void __launch_bounds__(256) softmax_k0(
    const gc::bfloat16* __restrict__ x_in,
    gc::bfloat16* __restrict__ softmax_out) {
  if (!gc::wait_for_previous_kernel()) return;
  softmax_k0_fusion0(blockIdx.x, x_in, softmax_out);
}
