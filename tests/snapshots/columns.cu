// var_k0: 3 blocks of 256 threads, with 2048 bytes of shared memory.
//   a_in     float32[100000, 96]
//   var_out  float32[1, 1, 96]

#include "graphc.cuh"

// 96 columns of 64, 32 threads to each.
__device__ __forceinline__ void var_k0_fusion0(
    const int tile,
    const float* __restrict__ a_in,
    float* __restrict__ var_out) {
  const gc::ThreadGroup</*Lanes=*/32, /*Stride=*/8> group = {};
  const int lane = group.lane();
  [[maybe_unused]] const int row = tile * 32 + group.index() * 4;

  auto sum0 = gc::Vector<float, 4>::of(0.0f);
  #pragma unroll
  for (int step = 0; step < 2; ++step) {
    [[maybe_unused]] const int at = step * 32 + lane;
    const auto a_0 = gc::load<4>(&a_in[at * 150048 + row]);
    #pragma unroll
    for (int i = 0; i < 4; ++i) {
      sum0[i] = gc::add(sum0[i], a_0[i] * 0.015625f);
    }
  }
  static_assert(group.shared_bytes<256, decltype(sum0)> <= 2048);
  group.all_reduce(sum0, [](auto a, auto b) { return gc::add(a, b); });

  if (lane == 0) {
    gc::Vector<float, 4> sum_1;
    #pragma unroll
    for (int i = 0; i < 4; ++i) {
      sum_1[i] = sum0[i];
    }
    gc::store(&var_out[row], sum_1);
  }
}

extern "C" __global__ void __launch_bounds__(256) var_k0(
    const float* __restrict__ a_in,
    float* __restrict__ var_out) {
  if (!gc::wait_for_previous_kernel()) return;
  var_k0_fusion0(blockIdx.x, a_in, var_out);
}

// var_k1: 750 blocks of 256 threads, with 2048 bytes of shared memory.
//   a_in      float32[100000, 96]
//   var_in    float32[1, 1, 96]
//   var_out   float32[1, 250, 1, 96]
//   var2_out  float32[1, 250, 1, 96]
//   var3_out  float32[1, 250, 1, 96]

#include "graphc.cuh"

// 24000 columns of 400, 32 threads to each.
__device__ __forceinline__ void var_k1_fusion0(
    const int tile,
    const float* __restrict__ a_in,
    const float* __restrict__ var_in,
    float* __restrict__ var_out,
    float* __restrict__ var2_out,
    float* __restrict__ var3_out) {
  const gc::ThreadGroup</*Lanes=*/32, /*Stride=*/8> group = {};
  const int lane = group.lane();
  [[maybe_unused]] const int row = tile * 32 + group.index() * 4;

  const auto var_1 = gc::load<4>(&var_in[row / 4 % 24 * 4]);
  auto sum0 = gc::Vector<float, 4>::of(0.0f);
  auto sum1 = gc::Vector<float, 4>::of(0.0f);
  auto sum2 = gc::Vector<float, 4>::of(0.0f);
  #pragma unroll 4
  for (int step = 0; step < 12; ++step) {
    [[maybe_unused]] const int at = step * 32 + lane;
    const auto a_0 = gc::load<4>(&a_in[row / 4 / 24 * 38400 + at * 96 + row / 4 % 24 * 4]);
    #pragma unroll
    for (int i = 0; i < 4; ++i) {
      sum0[i] = gc::add(sum0[i], a_0[i]);
      const float subtract_2 = a_0[i] - var_1[i];
      sum1[i] = gc::add(sum1[i], subtract_2);
      sum2[i] = gc::add(sum2[i], gc::square(subtract_2));
    }
  }
  if (const int at = 384 + lane; at < 400) {
    const auto a_0 = gc::load<4>(&a_in[row / 4 / 24 * 38400 + at * 96 + row / 4 % 24 * 4]);
    #pragma unroll
    for (int i = 0; i < 4; ++i) {
      sum0[i] = gc::add(sum0[i], a_0[i]);
      const float subtract_2 = a_0[i] - var_1[i];
      sum1[i] = gc::add(sum1[i], subtract_2);
      sum2[i] = gc::add(sum2[i], gc::square(subtract_2));
    }
  }
  static_assert(group.shared_bytes<256, decltype(sum0)> <= 2048);
  group.all_reduce(sum0, [](auto a, auto b) { return gc::add(a, b); });
  static_assert(group.shared_bytes<256, decltype(sum1)> <= 2048);
  group.all_reduce(sum1, [](auto a, auto b) { return gc::add(a, b); });
  static_assert(group.shared_bytes<256, decltype(sum2)> <= 2048);
  group.all_reduce(sum2, [](auto a, auto b) { return gc::add(a, b); });

  if (lane == 0) {
    gc::Vector<float, 4> sum_3;
    gc::Vector<float, 4> sum_4;
    gc::Vector<float, 4> sum_5;
    #pragma unroll
    for (int i = 0; i < 4; ++i) {
      sum_3[i] = sum0[i];
      sum_4[i] = sum1[i];
      sum_5[i] = sum2[i];
    }
    gc::store(&var_out[row], sum_3);
    gc::store(&var2_out[row], sum_4);
    gc::store(&var3_out[row], sum_5);
  }
}

extern "C" __global__ void __launch_bounds__(256) var_k1(
    const float* __restrict__ a_in,
    const float* __restrict__ var_in,
    float* __restrict__ var_out,
    float* __restrict__ var2_out,
    float* __restrict__ var3_out) {
  if (!gc::wait_for_previous_kernel()) return;
  var_k1_fusion0(blockIdx.x, a_in, var_in, var_out, var2_out, var3_out);
}

// var_k2: 6 blocks of 256 threads, with 1024 bytes of shared memory.
//   var_in   float32[1, 250, 1, 96]
//   var2_in  float32[1, 1, 96]
//   var3_in  float32[1, 250, 1, 96]
//   var4_in  float32[1, 250, 1, 96]
//   var_out  float32[96]

#include "graphc.cuh"

// 96 columns of 250, 64 threads to each.
__device__ __forceinline__ void var_k2_fusion0(
    const int tile,
    const float* __restrict__ var_in,
    const float* __restrict__ var2_in,
    const float* __restrict__ var3_in,
    const float* __restrict__ var4_in,
    float* __restrict__ var_out) {
  const gc::ThreadGroup</*Lanes=*/64, /*Stride=*/4> group = {};
  const int lane = group.lane();
  [[maybe_unused]] const int row = tile * 16 + group.index() * 4;

  auto sum0 = gc::Vector<float, 4>::of(0.0f);
  auto sum1 = gc::Vector<float, 4>::of(0.0f);
  auto sum2 = gc::Vector<float, 4>::of(0.0f);
  #pragma unroll
  for (int step = 0; step < 4; ++step) {
    [[maybe_unused]] const int at = step * 64 + lane;
    if (at < 250) {
      const auto var_0 = gc::load<4>(&var_in[at * 96 + row]);
      const auto var_1 = gc::load<4>(&var3_in[at * 96 + row]);
      const auto var_2 = gc::load<4>(&var4_in[at * 96 + row]);
      #pragma unroll
      for (int i = 0; i < 4; ++i) {
        sum0[i] = gc::add(sum0[i], var_0[i]);
        sum1[i] = gc::add(sum1[i], var_1[i]);
        sum2[i] = gc::add(sum2[i], var_2[i]);
      }
    }
  }
  static_assert(group.shared_bytes<256, decltype(sum0)> <= 1024);
  group.all_reduce(sum0, [](auto a, auto b) { return gc::add(a, b); });
  static_assert(group.shared_bytes<256, decltype(sum1)> <= 1024);
  group.all_reduce(sum1, [](auto a, auto b) { return gc::add(a, b); });
  static_assert(group.shared_bytes<256, decltype(sum2)> <= 1024);
  group.all_reduce(sum2, [](auto a, auto b) { return gc::add(a, b); });

  if (lane == 0) {
    const auto var_3 = gc::load<4>(&var2_in[row]);
    gc::Vector<float, 4> divide_6;
    #pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float subtract_4 = var_3[i] - sum0[i] / 100000.0f;
      const float multiply_5 = subtract_4 * (sum1[i] + (sum1[i] + 100000.0f * subtract_4));
      divide_6[i] = (sum2[i] + multiply_5) / 100000.0f;
    }
    gc::store(&var_out[row], divide_6);
  }
}

extern "C" __global__ void __launch_bounds__(256) var_k2(
    const float* __restrict__ var_in,
    const float* __restrict__ var2_in,
    const float* __restrict__ var3_in,
    const float* __restrict__ var4_in,
    float* __restrict__ var_out) {
  if (!gc::wait_for_previous_kernel()) return;
  var_k2_fusion0(blockIdx.x, var_in, var2_in, var3_in, var4_in, var_out);
}
