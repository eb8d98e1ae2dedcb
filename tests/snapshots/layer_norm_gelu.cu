// norm_gelu_k0: 16384 blocks of 256 threads, with 64 bytes of shared memory.
//   x_in            bfloat16[32768, 4096]
//   norm_weight_in  bfloat16[4096]
//   norm_bias_in    bfloat16[4096]
//   gelu_out        bfloat16[32768, 4096]

#include "graphc.cuh"

// 32768 rows of 4096, 128 threads to each.
__device__ __forceinline__ void norm_k0_fusion0(
    const int tile,
    const gc::bfloat16* __restrict__ x_in,
    const gc::bfloat16* __restrict__ norm_weight_in,
    const gc::bfloat16* __restrict__ norm_bias_in,
    gc::bfloat16* __restrict__ gelu_out) {
  const gc::ThreadGroup</*Lanes=*/128, /*Stride=*/1> group = {};
  const int lane = group.lane();
  [[maybe_unused]] const int row = tile * 2 + group.index();

  float x_0_kept[4][8];
  float sum0 = 0.0f;
  #pragma unroll
  for (int step = 0; step < 4; ++step) {
    [[maybe_unused]] const int at = step * 1024 + lane * 8;
    const auto x_0 = gc::load<8>(&x_in[row * 4096 + at]);
    #pragma unroll
    for (int i = 0; i < 8; ++i) {
      sum0 = gc::add(sum0, x_0[i]);
      x_0_kept[step][i] = x_0[i];
    }
  }
  static_assert(group.shared_bytes<256, decltype(sum0)> <= 64);
  group.all_reduce(sum0, [](auto a, auto b) { return gc::add(a, b); });

  const float multiply_1 = sum0 * 0.00024414062f;
  float subtract_2_kept[4][8];
  float sum1 = 0.0f;
  #pragma unroll
  for (int step = 0; step < 4; ++step) {
    [[maybe_unused]] const int at = step * 1024 + lane * 8;
    #pragma unroll
    for (int i = 0; i < 8; ++i) {
      const float subtract_2 = x_0_kept[step][i] - multiply_1;
      sum1 = gc::add(sum1, gc::square(subtract_2));
      subtract_2_kept[step][i] = subtract_2;
    }
  }
  static_assert(group.shared_bytes<256, decltype(sum1)> <= 64);
  group.all_reduce(sum1, [](auto a, auto b) { return gc::add(a, b); });

  const float norm_3 = gc::rsqrt(sum1 * 0.00024414062f + 1e-05f);
  #pragma unroll
  for (int step = 0; step < 4; ++step) {
    [[maybe_unused]] const int at = step * 1024 + lane * 8;
    const auto norm_weight_4 = gc::load<8>(&norm_weight_in[at]);
    const auto norm_bias_5 = gc::load<8>(&norm_bias_in[at]);
    gc::Vector<float, 8> astype_7;
    #pragma unroll
    for (int i = 0; i < 8; ++i) {
      const float add_6 = subtract_2_kept[step][i] * norm_3 * norm_weight_4[i] + norm_bias_5[i];
      astype_7[i] = gc::gelu(gc::cast<gc::bfloat16>(add_6));
    }
    gc::store(&gelu_out[row * 4096 + at], astype_7);
  }
}

extern "C" __global__ void __launch_bounds__(256) norm_gelu_k0(
    const gc::bfloat16* __restrict__ x_in,
    const gc::bfloat16* __restrict__ norm_weight_in,
    const gc::bfloat16* __restrict__ norm_bias_in,
    gc::bfloat16* __restrict__ gelu_out) {
  if (!gc::wait_for_previous_kernel()) return;
  norm_k0_fusion0(blockIdx.x, x_in, norm_weight_in, norm_bias_in, gelu_out);
}
