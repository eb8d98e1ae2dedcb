// log_softmax_k0: 2048 blocks of 256 threads, with 528 bytes of shared memory.
//   a_in             float32[512, 32768]
//   log_softmax_out  float32[512, 32768]

#include "graphc.cuh"
#include "reduce/cluster_group.cuh"

// 512 rows of 32768, 1024 threads to each.
__device__ __forceinline__ void log_softmax_k0_fusion0(
    const int tile,
    const float* __restrict__ a_in,
    float* __restrict__ log_softmax_out) {
  gc::ClusterGroup</*Lanes=*/1024, /*Blocks=*/4> group;
  static_assert(group.shared_bytes == 528);
  const int lane = group.lane();
  [[maybe_unused]] const int row = tile / 4;

  float a_0_kept[8][4];
  float max0 = -gc::infinity;
  #pragma unroll
  for (int step = 0; step < 8; ++step) {
    [[maybe_unused]] const int at = step * 4096 + lane * 4;
    const auto a_0 = gc::load<4>(&a_in[row * 32768 + at]);
    #pragma unroll
    for (int i = 0; i < 4; ++i) {
      max0 = gc::maximum(max0, a_0[i]);
      a_0_kept[step][i] = a_0[i];
    }
  }
  group.all_reduce(max0, [](auto a, auto b) { return gc::maximum(a, b); });

  float subtract_1_kept[8][4];
  float sum1 = 0.0f;
  #pragma unroll
  for (int step = 0; step < 8; ++step) {
    [[maybe_unused]] const int at = step * 4096 + lane * 4;
    #pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float subtract_1 = a_0_kept[step][i] - max0;
      sum1 = gc::add(sum1, gc::exp(subtract_1));
      subtract_1_kept[step][i] = subtract_1;
    }
  }
  group.all_reduce(sum1, [](auto a, auto b) { return gc::add(a, b); });

  const float log_2 = gc::log(sum1);
  #pragma unroll
  for (int step = 0; step < 8; ++step) {
    [[maybe_unused]] const int at = step * 4096 + lane * 4;
    gc::Vector<float, 4> subtract_3;
    #pragma unroll
    for (int i = 0; i < 4; ++i) {
      subtract_3[i] = subtract_1_kept[step][i] - log_2;
    }
    gc::store(&log_softmax_out[row * 32768 + at], subtract_3);
  }
}

extern "C" __global__ void __cluster_dims__(4) __launch_bounds__(256) log_softmax_k0(
    const float* __restrict__ a_in,
    float* __restrict__ log_softmax_out) {
  if (!gc::wait_for_previous_kernel()) return;
  log_softmax_k0_fusion0(blockIdx.x, a_in, log_softmax_out);
}
