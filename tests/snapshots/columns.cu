// var_k0: 375 blocks of 256 threads, with 2048 bytes of shared memory.
//   a_in     float32[100000, 96]
//   var_out  float32[1, 125, 1, 96]

#include "graphc.cuh"

// 12000 columns of 800, 32 threads to each.
__device__ __forceinline__ void var_k0_fusion0(
    const int tile,
    const float* __restrict__ a_in,
    float* __restrict__ var_out) {
  const gc::ThreadGroup</*Lanes=*/32, /*Stride=*/8> group = {};
  const int lane = group.lane();
  [[maybe_unused]] const int row = tile * 32 + group.index() * 4;

  auto sum0 = gc::Vector<float, 4>::of(0.0f);
  #pragma unroll 4
  for (int step = 0; step < 25; ++step) {
    [[maybe_unused]] const int at = step * 32 + lane;
    const auto a_0 = gc::load<4>(&a_in[row / 4 / 24 * 76800 + at * 96 + row / 4 % 24 * 4]);
    #pragma unroll
    for (int i = 0; i < 4; ++i) {
      sum0[i] = gc::add(sum0[i], a_0[i]);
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
  var_k0_fusion0(blockIdx.x, a_in, var_out);
}

// var_k1: 3 blocks of 256 threads, with 2048 bytes of shared memory.
//   var_in   float32[1, 125, 1, 96]
//   var_out  float32[1, 96]

#include "graphc.cuh"

// 96 columns of 125, 32 threads to each.
__device__ __forceinline__ void var_k1_fusion0(
    const int tile,
    const float* __restrict__ var_in,
    float* __restrict__ var_out) {
  const gc::ThreadGroup</*Lanes=*/32, /*Stride=*/8> group = {};
  const int lane = group.lane();
  [[maybe_unused]] const int row = tile * 32 + group.index() * 4;

  auto sum0 = gc::Vector<float, 4>::of(0.0f);
  #pragma unroll
  for (int step = 0; step < 4; ++step) {
    [[maybe_unused]] const int at = step * 32 + lane;
    if (at < 125) {
      const auto var_0 = gc::load<4>(&var_in[at * 96 + row]);
      #pragma unroll
      for (int i = 0; i < 4; ++i) {
        sum0[i] = gc::add(sum0[i], var_0[i]);
      }
    }
  }
  static_assert(group.shared_bytes<256, decltype(sum0)> <= 2048);
  group.all_reduce(sum0, [](auto a, auto b) { return gc::add(a, b); });

  if (lane == 0) {
    gc::Vector<float, 4> divide_1;
    #pragma unroll
    for (int i = 0; i < 4; ++i) {
      divide_1[i] = sum0[i] / 100000.0f;
    }
    gc::store(&var_out[row], divide_1);
  }
}

extern "C" __global__ void __launch_bounds__(256) var_k1(
    const float* __restrict__ var_in,
    float* __restrict__ var_out) {
  var_k1_fusion0(blockIdx.x, var_in, var_out);
}

// var_k2: 375 blocks of 256 threads, with 2048 bytes of shared memory.
//   a_in     float32[100000, 96]
//   var_in   float32[1, 96]
//   var_out  float32[1, 125, 1, 96]

#include "graphc.cuh"

// 12000 columns of 800, 32 threads to each.
__device__ __forceinline__ void var_k2_fusion0(
    const int tile,
    const float* __restrict__ a_in,
    const float* __restrict__ var_in,
    float* __restrict__ var_out) {
  const gc::ThreadGroup</*Lanes=*/32, /*Stride=*/8> group = {};
  const int lane = group.lane();
  [[maybe_unused]] const int row = tile * 32 + group.index() * 4;

  const auto var_1 = gc::load<4>(&var_in[row / 4 % 24 * 4]);
  auto sum0 = gc::Vector<float, 4>::of(0.0f);
  #pragma unroll 4
  for (int step = 0; step < 25; ++step) {
    [[maybe_unused]] const int at = step * 32 + lane;
    const auto a_0 = gc::load<4>(&a_in[row / 4 / 24 * 76800 + at * 96 + row / 4 % 24 * 4]);
    #pragma unroll
    for (int i = 0; i < 4; ++i) {
      sum0[i] = gc::add(sum0[i], gc::square(a_0[i] - var_1[i]));
    }
  }
  static_assert(group.shared_bytes<256, decltype(sum0)> <= 2048);
  group.all_reduce(sum0, [](auto a, auto b) { return gc::add(a, b); });

  if (lane == 0) {
    gc::Vector<float, 4> sum_2;
    #pragma unroll
    for (int i = 0; i < 4; ++i) {
      sum_2[i] = sum0[i];
    }
    gc::store(&var_out[row], sum_2);
  }
}

extern "C" __global__ void __launch_bounds__(256) var_k2(
    const float* __restrict__ a_in,
    const float* __restrict__ var_in,
    float* __restrict__ var_out) {
  var_k2_fusion0(blockIdx.x, a_in, var_in, var_out);
}

// var_k3: 3 blocks of 256 threads, with 2048 bytes of shared memory.
//   var_in   float32[1, 125, 1, 96]
//   var_out  float32[96]

#include "graphc.cuh"

// 96 columns of 125, 32 threads to each.
__device__ __forceinline__ void var_k3_fusion0(
    const int tile,
    const float* __restrict__ var_in,
    float* __restrict__ var_out) {
  const gc::ThreadGroup</*Lanes=*/32, /*Stride=*/8> group = {};
  const int lane = group.lane();
  [[maybe_unused]] const int row = tile * 32 + group.index() * 4;

  auto sum0 = gc::Vector<float, 4>::of(0.0f);
  #pragma unroll
  for (int step = 0; step < 4; ++step) {
    [[maybe_unused]] const int at = step * 32 + lane;
    if (at < 125) {
      const auto var_0 = gc::load<4>(&var_in[at * 96 + row]);
      #pragma unroll
      for (int i = 0; i < 4; ++i) {
        sum0[i] = gc::add(sum0[i], var_0[i]);
      }
    }
  }
  static_assert(group.shared_bytes<256, decltype(sum0)> <= 2048);
  group.all_reduce(sum0, [](auto a, auto b) { return gc::add(a, b); });

  if (lane == 0) {
    gc::Vector<float, 4> divide_1;
    #pragma unroll
    for (int i = 0; i < 4; ++i) {
      divide_1[i] = sum0[i] / 100000.0f;
    }
    gc::store(&var_out[row], divide_1);
  }
}

extern "C" __global__ void __launch_bounds__(256) var_k3(
    const float* __restrict__ var_in,
    float* __restrict__ var_out) {
  var_k3_fusion0(blockIdx.x, var_in, var_out);
}
