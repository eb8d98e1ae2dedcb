// hidden_k0: 128 blocks of 256 threads, with 36864 bytes of shared memory.
//   x_in              float32[128, 784]
//   hidden_weight_in  float32[784, 1024]
//   hidden_bias_in    float32[1024]
//   hidden_out        float32[128, 1024]

#include "graphc.cuh"
#include "gemm/direct.cuh"

// GEMM 128 x 784 x 1024, by 3xTF32 mma.sync from registers in tiles of 32 x 32.
__device__ __forceinline__ void hidden_k0_fusion0(
    const int tile,
    const float* __restrict__ x_in,
    const float* __restrict__ hidden_weight_in,
    const float* __restrict__ hidden_bias_in,
    float* __restrict__ hidden_out) {
  const auto coord = gc::rasterize<int>(tile, 4, 32);
  const int first_row = coord.m * 32, first_column = coord.n * 32;
  using Gemm = gc::DirectGemm<float, /*BlockM=*/32, /*BlockN=*/32, /*WarpM=*/32, /*WarpN=*/32>;
  static_assert(Gemm::shared_bytes == 36864);
  const auto load_a = [&](const int row, const int k) {
    gc::Vector<float, 4> values = {};
    if (k < 784) {
      const auto x_0 = gc::load<4>(&x_in[row * 784 + k]);
      #pragma unroll
      for (int i = 0; i < 4; ++i) {
        values[i] = x_0[i];
      }
    }
    return values;
  };
  const auto a = Gemm::a<4, gc::Major::K>(load_a, first_row);
  const auto load_b = [&](const int column, const int k) {
    gc::Vector<float, 4> values = {};
    if (k < 784) {
      const auto hidden_weight_0 = gc::load<4>(&hidden_weight_in[k * 1024 + column]);
      #pragma unroll
      for (int i = 0; i < 4; ++i) {
        values[i] = hidden_weight_0[i];
      }
    }
    return values;
  };
  const auto b = Gemm::b<4, gc::Major::MN>(load_b, first_column);
  const auto epilogue = [&](int row, int column) {
    const auto hidden_bias_0 = gc::load<4>(&hidden_bias_in[column]);
    return [&, row, column, hidden_bias_0](const gc::Vector<float, 4>& sums) {
      gc::Vector<float, 4> hidden_1;
      #pragma unroll
      for (int i = 0; i < 4; ++i) {
        hidden_1[i] = gc::sigmoid(sums[i] + hidden_bias_0[i]);
      }
      gc::store(&hidden_out[row * 1024 + column], hidden_1);
    };
  };
  const auto finish = Gemm::start_epilogue<4, 0>(epilogue, first_row, first_column);  // whose loads travel during the mainloop

  Gemm::mainloop(0, a, b, int(0), int(784));
  Gemm::run_epilogue(finish);
}

extern "C" __global__ void __launch_bounds__(256, 1) hidden_k0(
    const float* __restrict__ x_in,
    const float* __restrict__ hidden_weight_in,
    const float* __restrict__ hidden_bias_in,
    float* __restrict__ hidden_out) {
  if (!gc::wait_for_previous_kernel()) return;
  hidden_k0_fusion0(blockIdx.x, x_in, hidden_weight_in, hidden_bias_in, hidden_out);
}

// out_binary_cross_entropy_with_logits_bin_k1: 128 blocks of 256 threads, with 64 bytes of shared memory.
//   target_in                                     float32[128, 1]
//   hidden_in                                     float32[128, 1024]
//   out_weight_in                                 float32[1024, 1]
//   out_bias_in                                   float32[1]
//   binary_cross_entropy_with_logits_out          float32[128, 1]
//   binary_cross_entropy_with_logits_gradien_out  float32[128, 1]
//   hidden_gradient_out                           float32[128, 1024]

#include "graphc.cuh"

// 128 rows of 1024, 256 threads to each.
__device__ __forceinline__ void out_k1_fusion0(
    const int tile,
    const float* __restrict__ target_in,
    const float* __restrict__ hidden_in,
    const float* __restrict__ out_weight_in,
    const float* __restrict__ out_bias_in,
    float* __restrict__ binary_cross_entropy_with_logits_out,
    float* __restrict__ binary_cross_entropy_with_logits_gradien_out,
    float* __restrict__ hidden_gradient_out) {
  const gc::ThreadGroup</*Lanes=*/256, /*Stride=*/1> group = {};
  const int lane = group.lane();
  [[maybe_unused]] const int row = tile * 1 + group.index();

  float out_weight_1_kept[1][4];
  float hidden_0_kept[1][4];
  float sum0 = 0.0f;
  #pragma unroll
  for (int step = 0; step < 1; ++step) {
    [[maybe_unused]] const int at = step * 1024 + lane * 4;
    const auto hidden_0 = gc::load<4>(&hidden_in[row * 1024 + at]);
    const auto out_weight_1 = gc::load<4>(&out_weight_in[at]);
    #pragma unroll
    for (int i = 0; i < 4; ++i) {
      sum0 = gc::add(sum0, hidden_0[i] * out_weight_1[i]);
      out_weight_1_kept[step][i] = out_weight_1[i];
      hidden_0_kept[step][i] = hidden_0[i];
    }
  }
  static_assert(group.shared_bytes<256, decltype(sum0)> <= 64);
  group.all_reduce(sum0, [](auto a, auto b) { return gc::add(a, b); });

  const float target_2 = target_in[row];
  const float out_bias_3 = out_bias_in[0];
  const float out_4 = sum0 + out_bias_3;
  const bool bitwise_and_5 = gc::bitwise_and(gc::isinf(out_4), target_2 == gc::cast<float>(out_4 > 0.0f));
  const float nextafter_6 = gc::nextafter<float>(out_4, bitwise_and_5 ? 0.0f : out_4);
  const float multiply_7 = 0.0078125f * (1.0f - target_2) * gc::sigmoid(nextafter_6);
  const float add_8 = multiply_7 + -(0.0078125f * target_2 * gc::sigmoid(-nextafter_6));
  #pragma unroll
  for (int step = 0; step < 1; ++step) {
    [[maybe_unused]] const int at = step * 1024 + lane * 4;
    gc::Vector<float, 4> multiply_10;
    #pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float multiply_9 = add_8 * out_weight_1_kept[step][i] * (hidden_0_kept[step][i] * (1.0f - hidden_0_kept[step][i]));
      multiply_10[i] = multiply_9;
    }
    gc::store(&hidden_gradient_out[row * 1024 + at], multiply_10);
  }

  if (lane == 0) {
    binary_cross_entropy_with_logits_out[row] = nextafter_6;
    binary_cross_entropy_with_logits_gradien_out[row] = add_8;
  }
}

extern "C" __global__ void __launch_bounds__(256) out_binary_cross_entropy_with_logits_bin_k1(
    const float* __restrict__ target_in,
    const float* __restrict__ hidden_in,
    const float* __restrict__ out_weight_in,
    const float* __restrict__ out_bias_in,
    float* __restrict__ binary_cross_entropy_with_logits_out,
    float* __restrict__ binary_cross_entropy_with_logits_gradien_out,
    float* __restrict__ hidden_gradient_out) {
  if (!gc::wait_for_previous_kernel()) return;
  out_k1_fusion0(blockIdx.x, target_in, hidden_in, out_weight_in, out_bias_in,
      binary_cross_entropy_with_logits_out, binary_cross_entropy_with_logits_gradien_out,
      hidden_gradient_out);
}

// binary_cross_entropy_with_logits_out_gra_k2: 170 blocks of 256 threads, with 33792 bytes of shared memory.
//   target_in                                    float32[128, 1]
//   binary_cross_entropy_with_logits_in          float32[128, 1]
//   binary_cross_entropy_with_logits_out         float32[]
//   out_bias_io                                  float32[1]
//   binary_cross_entropy_with_logits_gradien_in  float32[128, 1]
//   out_bias_momentum_io                         float32[1]
//   hidden_in                                    float32[128, 1024]
//   out_weight_io                                float32[1024, 1]
//   out_weight_momentum_io                       float32[1024, 1]
//   hidden_bias_io                               float32[1024]
//   hidden_gradient_in                           float32[128, 1024]
//   hidden_bias_momentum_io                      float32[1024]
//   x_in                                         float32[128, 784]
//   hidden_weight_io                             float32[784, 1024]
//   hidden_weight_momentum_io                    float32[784, 1024]

#include "graphc.cuh"
#include "gemm/direct.cuh"

// 1 rows of 128, 32 threads to each.
__device__ __forceinline__ void binary_cross_entropy_with_logits_k2_fusion0(
    const int tile,
    const float* __restrict__ target_in,
    const float* __restrict__ binary_cross_entropy_with_logits_in,
    float* __restrict__ binary_cross_entropy_with_logits_out) {
  const gc::ThreadGroup</*Lanes=*/32, /*Stride=*/1> group = {};
  const int lane = group.lane();
  // Threads past the end repeat the last row or column, since all must reach the barriers, and store nothing.
  const int wanted = tile * 8 + group.index();
  const bool is_live = wanted < 1;
  [[maybe_unused]] const int row = is_live ? wanted : 0;

  float sum0 = 0.0f;
  #pragma unroll
  for (int step = 0; step < 1; ++step) {
    [[maybe_unused]] const int at = step * 128 + lane * 4;
    const auto target_0 = gc::load<4>(&target_in[at]);
    const auto binary_cross_entropy_with_logits_1 = gc::load<4>(&binary_cross_entropy_with_logits_in[at]);
    #pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float logaddexp_2 = gc::logaddexp(-binary_cross_entropy_with_logits_1[i], 0.0f);
      const float logaddexp_3 = gc::logaddexp(binary_cross_entropy_with_logits_1[i], 0.0f);
      const float add_4 = target_0[i] * logaddexp_2 + (1.0f - target_0[i]) * logaddexp_3;
      sum0 = gc::add(sum0, add_4);
    }
  }
  static_assert(group.shared_bytes<256, decltype(sum0)> <= 0);
  group.all_reduce(sum0, [](auto a, auto b) { return gc::add(a, b); });

  if (lane == 0 && is_live) {
    const float multiply_5 = sum0 * 0.0078125f;
    binary_cross_entropy_with_logits_out[0] = multiply_5;
  }
}

// 1 rows of 128, 32 threads to each.
__device__ __forceinline__ void out_gradient_k2_fusion1(
    const int tile,
    float* __restrict__ out_bias_io,
    const float* __restrict__ binary_cross_entropy_with_logits_gradien_in,
    float* __restrict__ out_bias_momentum_io) {
  const gc::ThreadGroup</*Lanes=*/32, /*Stride=*/1> group = {};
  const int lane = group.lane();
  // Threads past the end repeat the last row or column, since all must reach the barriers, and store nothing.
  const int wanted = tile * 8 + group.index();
  const bool is_live = wanted < 1;
  [[maybe_unused]] const int row = is_live ? wanted : 0;

  float sum0 = 0.0f;
  #pragma unroll
  for (int step = 0; step < 1; ++step) {
    [[maybe_unused]] const int at = step * 128 + lane * 4;
    const auto binary_cross_entropy_with_logits_gradien_0 = gc::load<4>(&binary_cross_entropy_with_logits_gradien_in[at]);
    #pragma unroll
    for (int i = 0; i < 4; ++i) {
      sum0 = gc::add(sum0, binary_cross_entropy_with_logits_gradien_0[i]);
    }
  }
  static_assert(group.shared_bytes<256, decltype(sum0)> <= 0);
  group.all_reduce(sum0, [](auto a, auto b) { return gc::add(a, b); });

  if (lane == 0 && is_live) {
    const float out_bias_momentum_1 = out_bias_momentum_io[0];
    const float add_2 = 0.9f * out_bias_momentum_1 + sum0;
    const float out_bias_3 = out_bias_io[0];
    const float subtract_4 = out_bias_3 - 0.01f * add_2;
    out_bias_momentum_io[0] = add_2;
    out_bias_io[0] = subtract_4;
  }
}

// 1024 columns of 128, 32 threads to each.
__device__ __forceinline__ void out_gradient_k2_fusion2(
    const int tile,
    const float* __restrict__ hidden_in,
    float* __restrict__ out_weight_io,
    const float* __restrict__ binary_cross_entropy_with_logits_gradien_in,
    float* __restrict__ out_weight_momentum_io) {
  const gc::ThreadGroup</*Lanes=*/32, /*Stride=*/8> group = {};
  const int lane = group.lane();
  [[maybe_unused]] const int row = tile * 32 + group.index() * 4;

  auto sum0 = gc::Vector<float, 4>::of(0.0f);
  #pragma unroll
  for (int step = 0; step < 4; ++step) {
    [[maybe_unused]] const int at = step * 32 + lane;
    const auto hidden_0 = gc::load<4>(&hidden_in[at * 1024 + row]);
    const float binary_cross_entropy_with_logits_gradien_1 = binary_cross_entropy_with_logits_gradien_in[at];
    #pragma unroll
    for (int i = 0; i < 4; ++i) {
      sum0[i] = gc::add(sum0[i], hidden_0[i] * binary_cross_entropy_with_logits_gradien_1);
    }
  }
  static_assert(group.shared_bytes<256, decltype(sum0)> <= 2048);
  group.all_reduce(sum0, [](auto a, auto b) { return gc::add(a, b); });

  if (lane == 0) {
    const auto out_weight_momentum_2 = gc::load<4>(&out_weight_momentum_io[row]);
    const auto out_weight_5 = gc::load<4>(&out_weight_io[row]);
    gc::Vector<float, 4> add_4;
    gc::Vector<float, 4> subtract_6;
    #pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float add_3 = 0.9f * out_weight_momentum_2[i] + sum0[i];
      add_4[i] = add_3;
      subtract_6[i] = out_weight_5[i] - 0.01f * add_3;
    }
    gc::store(&out_weight_momentum_io[row], add_4);
    gc::store(&out_weight_io[row], subtract_6);
  }
}

// 1024 columns of 128, 32 threads to each.
__device__ __forceinline__ void hidden_gradient_k2_fusion3(
    const int tile,
    float* __restrict__ hidden_bias_io,
    const float* __restrict__ hidden_gradient_in,
    float* __restrict__ hidden_bias_momentum_io) {
  const gc::ThreadGroup</*Lanes=*/32, /*Stride=*/8> group = {};
  const int lane = group.lane();
  [[maybe_unused]] const int row = tile * 32 + group.index() * 4;

  auto sum0 = gc::Vector<float, 4>::of(0.0f);
  #pragma unroll
  for (int step = 0; step < 4; ++step) {
    [[maybe_unused]] const int at = step * 32 + lane;
    const auto hidden_gradient_0 = gc::load<4>(&hidden_gradient_in[at * 1024 + row]);
    #pragma unroll
    for (int i = 0; i < 4; ++i) {
      sum0[i] = gc::add(sum0[i], hidden_gradient_0[i]);
    }
  }
  static_assert(group.shared_bytes<256, decltype(sum0)> <= 2048);
  group.all_reduce(sum0, [](auto a, auto b) { return gc::add(a, b); });

  if (lane == 0) {
    const auto hidden_bias_momentum_1 = gc::load<4>(&hidden_bias_momentum_io[row]);
    const auto hidden_bias_4 = gc::load<4>(&hidden_bias_io[row]);
    gc::Vector<float, 4> add_3;
    gc::Vector<float, 4> subtract_5;
    #pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float add_2 = 0.9f * hidden_bias_momentum_1[i] + sum0[i];
      add_3[i] = add_2;
      subtract_5[i] = hidden_bias_4[i] - 0.01f * add_2;
    }
    gc::store(&hidden_bias_momentum_io[row], add_3);
    gc::store(&hidden_bias_io[row], subtract_5);
  }
}

// GEMM 784 x 128 x 1024, by 3xTF32 mma.sync from registers in tiles of 64 x 128.
__device__ __forceinline__ void hidden_gradient_k2_fusion4(
    const int tile,
    const float* __restrict__ x_in,
    float* __restrict__ hidden_weight_io,
    const float* __restrict__ hidden_gradient_in,
    float* __restrict__ hidden_weight_momentum_io) {
  const auto coord = gc::rasterize<int>(tile, 13, 8);
  const int first_row = coord.m * 64, first_column = coord.n * 128;
  using Gemm = gc::DirectGemm<float, /*BlockM=*/64, /*BlockN=*/128, /*WarpM=*/32, /*WarpN=*/32>;
  static_assert(Gemm::shared_bytes == 33792);
  const auto load_a = [&](const int row, const int k) {
    gc::Vector<float, 4> values = {};
    if (row < 784 && k < 128) {
      const auto x_0 = gc::load<4>(&x_in[k * 784 + row]);
      #pragma unroll
      for (int i = 0; i < 4; ++i) {
        values[i] = x_0[i];
      }
    }
    return values;
  };
  const auto a = Gemm::a<4, gc::Major::MN>(load_a, first_row);
  const auto load_b = [&](const int column, const int k) {
    gc::Vector<float, 4> values = {};
    if (k < 128) {
      const auto hidden_gradient_0 = gc::load<4>(&hidden_gradient_in[k * 1024 + column]);
      #pragma unroll
      for (int i = 0; i < 4; ++i) {
        values[i] = hidden_gradient_0[i];
      }
    }
    return values;
  };
  const auto b = Gemm::b<4, gc::Major::MN>(load_b, first_column);
  const auto epilogue = [&](int row, int column) {
    const bool is_inside = row < 784;
    if (!is_inside) row = column = 0;
    const auto hidden_weight_momentum_0 = gc::load<4>(&hidden_weight_momentum_io[row * 1024 + column]);
    const auto hidden_weight_3 = gc::load<4>(&hidden_weight_io[row * 1024 + column]);
    return [&, row, column, is_inside, hidden_weight_momentum_0, hidden_weight_3](const gc::Vector<float, 4>& sums) {
      if (is_inside) {
        gc::Vector<float, 4> add_2;
        gc::Vector<float, 4> subtract_4;
        #pragma unroll
        for (int i = 0; i < 4; ++i) {
          const float add_1 = 0.9f * hidden_weight_momentum_0[i] + sums[i];
          add_2[i] = add_1;
          subtract_4[i] = hidden_weight_3[i] - 0.01f * add_1;
        }
        gc::store(&hidden_weight_momentum_io[row * 1024 + column], add_2);
        gc::store(&hidden_weight_io[row * 1024 + column], subtract_4);
      }
    };
  };

  Gemm::mainloop(0, a, b, int(0), int(128));
  Gemm::run_epilogue(gc::start_all<8>(0, [&](unsigned round) { return Gemm::start_epilogue<4, 0>(epilogue, first_row, first_column, round); }));  // the loads need not wait for the sums
}

extern "C" __global__ void __launch_bounds__(256, 1) binary_cross_entropy_with_logits_out_gra_k2(
    const float* __restrict__ target_in,
    const float* __restrict__ binary_cross_entropy_with_logits_in,
    float* __restrict__ binary_cross_entropy_with_logits_out,
    float* __restrict__ out_bias_io,
    const float* __restrict__ binary_cross_entropy_with_logits_gradien_in,
    float* __restrict__ out_bias_momentum_io,
    const float* __restrict__ hidden_in,
    float* __restrict__ out_weight_io,
    float* __restrict__ out_weight_momentum_io,
    float* __restrict__ hidden_bias_io,
    const float* __restrict__ hidden_gradient_in,
    float* __restrict__ hidden_bias_momentum_io,
    const float* __restrict__ x_in,
    float* __restrict__ hidden_weight_io,
    float* __restrict__ hidden_weight_momentum_io) {
  if (!gc::wait_for_previous_kernel()) return;
  if (blockIdx.x < 1) {
    binary_cross_entropy_with_logits_k2_fusion0(blockIdx.x, target_in,
        binary_cross_entropy_with_logits_in, binary_cross_entropy_with_logits_out);
  } else if (blockIdx.x < 2) {
    out_gradient_k2_fusion1(blockIdx.x - 1, out_bias_io,
        binary_cross_entropy_with_logits_gradien_in, out_bias_momentum_io);
  } else if (blockIdx.x < 34) {
    out_gradient_k2_fusion2(blockIdx.x - 2, hidden_in, out_weight_io,
        binary_cross_entropy_with_logits_gradien_in, out_weight_momentum_io);
  } else if (blockIdx.x < 66) {
    hidden_gradient_k2_fusion3(blockIdx.x - 34, hidden_bias_io, hidden_gradient_in,
        hidden_bias_momentum_io);
  } else {
    hidden_gradient_k2_fusion4(blockIdx.x - 66, x_in, hidden_weight_io, hidden_gradient_in,
        hidden_weight_momentum_io);
  }
}
