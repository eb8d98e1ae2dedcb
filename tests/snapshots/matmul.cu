// matmul_k0: 2000 blocks of 256 threads, with 64 bytes of shared memory.
//   a_in         float32[4000, 2056]
//   matmul_out   float32[4000, 1]
//   matmul2_out  float16[4000, 2056]
//   matmul3_out  float16[4000, 2056]

#include "graphc.cuh"

// 4000 rows of 2056, 128 threads to each.
__device__ __forceinline__ void matmul_k0_fusion0(
    const int tile,
    const float* __restrict__ a_in,
    float* __restrict__ matmul_out,
    gc::float16* __restrict__ matmul2_out,
    gc::float16* __restrict__ matmul3_out) {
  const gc::ThreadGroup</*Lanes=*/128, /*Stride=*/1> group = {};
  const int lane = group.lane();
  [[maybe_unused]] const int row = tile * 2 + group.index();

  float a_0_kept[5][4];
  float max0 = -gc::infinity;
  #pragma unroll
  for (int step = 0; step < 5; ++step) {
    [[maybe_unused]] const int at = step * 512 + lane * 4;
    if (at < 2056) {
      const auto a_0 = gc::load<4>(&a_in[row * 2056 + at]);
      #pragma unroll
      for (int i = 0; i < 4; ++i) {
        max0 = gc::maximum(max0, gc::abs(a_0[i]));
        a_0_kept[step][i] = a_0[i];
      }
    }
  }
  static_assert(group.shared_bytes<256, decltype(max0)> <= 64);
  group.all_reduce(max0, [](auto a, auto b) { return gc::maximum(a, b); });

  const float divide_1 = 1.0f / gc::float16_unit(max0);
  #pragma unroll
  for (int step = 0; step < 5; ++step) {
    [[maybe_unused]] const int at = step * 512 + lane * 4;
    if (at < 2056) {
      gc::Vector<float, 4> astype_3;
      gc::Vector<float, 4> astype_5;
      #pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float multiply_2 = a_0_kept[step][i] * divide_1;
        astype_3[i] = multiply_2;
        const float multiply_4 = (multiply_2 - gc::cast<gc::float16>(multiply_2)) * 1024.0f;
        astype_5[i] = multiply_4;
      }
      gc::store(&matmul2_out[row * 2056 + at], astype_3);
      gc::store(&matmul3_out[row * 2056 + at], astype_5);
    }
  }

  if (lane == 0) {
    matmul_out[row] = max0;
  }
}

extern "C" __global__ void __launch_bounds__(256) matmul_k0(
    const float* __restrict__ a_in,
    float* __restrict__ matmul_out,
    gc::float16* __restrict__ matmul2_out,
    gc::float16* __restrict__ matmul3_out) {
  if (!gc::wait_for_previous_kernel()) return;
  matmul_k0_fusion0(blockIdx.x, a_in, matmul_out, matmul2_out, matmul3_out);
}

// matmul_k1: 2048 blocks of 256 threads, with 64 bytes of shared memory.
//   b_in         float32[4096, 2056]
//   matmul_out   float32[4096, 1]
//   matmul2_out  float16[4096, 2056]
//   matmul3_out  float16[4096, 2056]

#include "graphc.cuh"

// 4096 rows of 2056, 128 threads to each.
__device__ __forceinline__ void matmul_k1_fusion0(
    const int tile,
    const float* __restrict__ b_in,
    float* __restrict__ matmul_out,
    gc::float16* __restrict__ matmul2_out,
    gc::float16* __restrict__ matmul3_out) {
  const gc::ThreadGroup</*Lanes=*/128, /*Stride=*/1> group = {};
  const int lane = group.lane();
  [[maybe_unused]] const int row = tile * 2 + group.index();

  float b_0_kept[5][4];
  float max0 = -gc::infinity;
  #pragma unroll
  for (int step = 0; step < 5; ++step) {
    [[maybe_unused]] const int at = step * 512 + lane * 4;
    if (at < 2056) {
      const auto b_0 = gc::load<4>(&b_in[row * 2056 + at]);
      #pragma unroll
      for (int i = 0; i < 4; ++i) {
        max0 = gc::maximum(max0, gc::abs(b_0[i]));
        b_0_kept[step][i] = b_0[i];
      }
    }
  }
  static_assert(group.shared_bytes<256, decltype(max0)> <= 64);
  group.all_reduce(max0, [](auto a, auto b) { return gc::maximum(a, b); });

  const float divide_1 = 1.0f / gc::float16_unit(max0);
  #pragma unroll
  for (int step = 0; step < 5; ++step) {
    [[maybe_unused]] const int at = step * 512 + lane * 4;
    if (at < 2056) {
      gc::Vector<float, 4> astype_3;
      gc::Vector<float, 4> astype_5;
      #pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float multiply_2 = b_0_kept[step][i] * divide_1;
        astype_3[i] = multiply_2;
        const float multiply_4 = (multiply_2 - gc::cast<gc::float16>(multiply_2)) * 1024.0f;
        astype_5[i] = multiply_4;
      }
      gc::store(&matmul2_out[row * 2056 + at], astype_3);
      gc::store(&matmul3_out[row * 2056 + at], astype_5);
    }
  }

  if (lane == 0) {
    matmul_out[row] = max0;
  }
}

extern "C" __global__ void __launch_bounds__(256) matmul_k1(
    const float* __restrict__ b_in,
    float* __restrict__ matmul_out,
    gc::float16* __restrict__ matmul2_out,
    gc::float16* __restrict__ matmul3_out) {
  if (!gc::wait_for_previous_kernel()) return;
  matmul_k1_fusion0(blockIdx.x, b_in, matmul_out, matmul2_out, matmul3_out);
}

// matmul_k2: 1 block of 256 threads, with 64 bytes of shared memory.
//   matmul_in   float32[4096, 1]
//   matmul_out  float32[1, 4096]

#include "graphc.cuh"

// 1 rows of 4096, 256 threads to each.
__device__ __forceinline__ void matmul_k2_fusion0(
    const int tile,
    const float* __restrict__ matmul_in,
    float* __restrict__ matmul_out) {
  const gc::ThreadGroup</*Lanes=*/256, /*Stride=*/1> group = {};
  const int lane = group.lane();
  [[maybe_unused]] const int row = tile * 1 + group.index();

  float float16_unit_1_kept[4][4];
  float max0 = -gc::infinity;
  #pragma unroll
  for (int step = 0; step < 4; ++step) {
    [[maybe_unused]] const int at = step * 1024 + lane * 4;
    const auto matmul_0 = gc::load<4>(&matmul_in[at]);
    #pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float float16_unit_1 = gc::float16_unit(matmul_0[i]);
      max0 = gc::maximum(max0, float16_unit_1);
      float16_unit_1_kept[step][i] = float16_unit_1;
    }
  }
  static_assert(group.shared_bytes<256, decltype(max0)> <= 64);
  group.all_reduce(max0, [](auto a, auto b) { return gc::maximum(a, b); });

  #pragma unroll
  for (int step = 0; step < 4; ++step) {
    [[maybe_unused]] const int at = step * 1024 + lane * 4;
    gc::Vector<float, 4> here_2;
    #pragma unroll
    for (int i = 0; i < 4; ++i) {
      here_2[i] = float16_unit_1_kept[step][i] / max0;
    }
    gc::store(&matmul_out[at], here_2);
  }
}

extern "C" __global__ void __launch_bounds__(256) matmul_k2(
    const float* __restrict__ matmul_in,
    float* __restrict__ matmul_out) {
  if (!gc::wait_for_previous_kernel()) return;
  matmul_k2_fusion0(blockIdx.x, matmul_in, matmul_out);
}

// matmul_k3: 132 blocks of 384 threads, with 229632 bytes of shared memory.
//   matmul_in   float16[4000, 2056]
//   matmul2_in  float16[4000, 2056]
//   matmul3_in  float16[4096, 2056]
//   matmul4_in  float16[4096, 2056]
//   matmul_out  float32[4000, 4096]

#include "graphc.cuh"
#include "gemm/wgmma.cuh"

// GEMM 4000 x 2056 x 4096, by 3xFP16 wgmma in tiles of 128 x 128.
__device__ __forceinline__ void matmul_k3_fusion0(
    const int tile,
    const gc::float16* __restrict__ matmul_in,
    const gc::float16* __restrict__ matmul2_in,
    const gc::float16* __restrict__ matmul3_in,
    const gc::float16* __restrict__ matmul4_in,
    float* __restrict__ matmul_out,
    const gc::TensorMap& a_map,
    const gc::TensorMap& b_map,
    const gc::TensorMap& a_low_map,
    const gc::TensorMap& b_low_map) {
  using Gemm = gc::WgmmaGemm<gc::float16, /*BlockM=*/128, /*BlockN=*/128, gc::Major::K, gc::Major::K, /*Planes=*/2,
                             /*Stages=*/3, /*ClusterM=*/2, /*Gathers=*/false, gc::Schedule::Cooperative>;
  static_assert(Gemm::shared_bytes <= 229632);
  Gemm::init_pipeline();
  if (Gemm::is_producer()) {
    // One thread keeps the pipeline full, and runs ahead into the next tile during the epilogue.
    Gemm::Producer producer;
    if (threadIdx.x != 0) return;
    for (int next = tile; next < 1024; next += 132) {
      const auto coord = gc::rasterize<int>(next, 32, 32);
      const int first_row = coord.m * 128, first_column = coord.n * 128;
      for (int step = 0; step < 33; ++step) {
        const int k = step * 64;
        producer.acquire(65536);
        producer.tma_load_a(0, gc::TiledOperand{a_map, 0}, first_row, k);
        producer.tma_load_b(0, gc::TiledOperand{b_map, 0}, first_column, k);
        producer.tma_load_a(1, gc::TiledOperand{a_low_map, 0}, first_row, k);
        producer.tma_load_b(1, gc::TiledOperand{b_low_map, 0}, first_column, k);
      }
    }
    producer.tail();
  } else {
    Gemm::Consumer consumer;
    for (int next = tile; next < 1024; next += 132) {
      const auto coord = gc::rasterize<int>(next, 32, 32);
      const int first_row = coord.m * 128, first_column = coord.n * 128;
      const auto epilogue = [&](int row, int column) {
        const bool is_inside = row < 4000;
        return [&, row, column, is_inside](const gc::Vector<float, 4>& sums) {
          if (is_inside) {
            gc::Vector<float, 4> matmul_0;
            #pragma unroll
            for (int i = 0; i < 4; ++i) {
              matmul_0[i] = sums[i];
            }
            gc::store(&matmul_out[row * 4096 + column], matmul_0);
          }
        };
      };
      consumer.mainloop(33);
      consumer.run_epilogue<float, 4, 1>(epilogue, first_row, first_column);
    }
  }
}

extern "C" __global__ void __cluster_dims__(2) __launch_bounds__(384, 1) matmul_k3(
    const gc::float16* __restrict__ matmul_in,
    const gc::float16* __restrict__ matmul2_in,
    const gc::float16* __restrict__ matmul3_in,
    const gc::float16* __restrict__ matmul4_in,
    float* __restrict__ matmul_out,
    const __grid_constant__ gc::TensorMap a_map,
    const __grid_constant__ gc::TensorMap b_map,
    const __grid_constant__ gc::TensorMap a_low_map,
    const __grid_constant__ gc::TensorMap b_low_map) {
  if (!gc::wait_for_previous_kernel()) return;
  matmul_k3_fusion0(blockIdx.x, matmul_in, matmul2_in, matmul3_in, matmul4_in, matmul_out,
      a_map, b_map, a_low_map, b_low_map);
}

// matmul_k4: 2000 blocks of 256 threads, with 64 bytes of shared memory.
//   matmul_in   float32[4000, 4096]
//   matmul2_in  float32[1, 4096]
//   matmul_out  float32[4000, 1]

#include "graphc.cuh"

// 4000 rows of 4096, 128 threads to each.
__device__ __forceinline__ void matmul_k4_fusion0(
    const int tile,
    const float* __restrict__ matmul_in,
    const float* __restrict__ matmul2_in,
    float* __restrict__ matmul_out) {
  const gc::ThreadGroup</*Lanes=*/128, /*Stride=*/1> group = {};
  const int lane = group.lane();
  [[maybe_unused]] const int row = tile * 2 + group.index();

  float sum0 = 0.0f;
  #pragma unroll
  for (int step = 0; step < 8; ++step) {
    [[maybe_unused]] const int at = step * 512 + lane * 4;
    const auto matmul_0 = gc::load<4>(&matmul_in[row * 4096 + at]);
    const auto matmul_1 = gc::load<4>(&matmul2_in[at]);
    #pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float multiply_2 = matmul_0[i] * matmul_1[i];
      sum0 = gc::add(sum0, multiply_2 * multiply_2);
    }
  }
  static_assert(group.shared_bytes<256, decltype(sum0)> <= 64);
  group.all_reduce(sum0, [](auto a, auto b) { return gc::add(a, b); });

  if (lane == 0) {
    matmul_out[row] = sum0;
  }
}

extern "C" __global__ void __launch_bounds__(256) matmul_k4(
    const float* __restrict__ matmul_in,
    const float* __restrict__ matmul2_in,
    float* __restrict__ matmul_out) {
  if (!gc::wait_for_previous_kernel()) return;
  matmul_k4_fusion0(blockIdx.x, matmul_in, matmul2_in, matmul_out);
}

// matmul_k5: 1 block of 256 threads, with 64 bytes of shared memory.
//   matmul_in   float32[4000, 1]
//   matmul2_in  float32[4000, 1]
//   matmul_out  bool[1, 1]

#include "graphc.cuh"

// 1 rows of 4000, 256 threads to each.
__device__ __forceinline__ void matmul_k5_fusion0(
    const int tile,
    const float* __restrict__ matmul_in,
    const float* __restrict__ matmul2_in,
    bool* __restrict__ matmul_out) {
  const gc::ThreadGroup</*Lanes=*/256, /*Stride=*/1> group = {};
  const int lane = group.lane();
  [[maybe_unused]] const int row = tile * 1 + group.index();

  bool all0 = true;
  #pragma unroll
  for (int step = 0; step < 4; ++step) {
    [[maybe_unused]] const int at = step * 1024 + lane * 4;
    if (at < 4000) {
      const auto matmul_0 = gc::load<4>(&matmul2_in[at]);
      const auto matmul_1 = gc::load<4>(&matmul_in[at]);
      #pragma unroll
      for (int i = 0; i < 4; ++i) {
        const bool bitwise_or_2 = gc::bitwise_or(matmul_0[i] >= 6.2989234e+12f, matmul_1[i] == 0.0f);
        const bool bitwise_and_3 = gc::bitwise_and(bitwise_or_2, matmul_0[i] < gc::infinity);
        all0 = gc::logical_and(all0, bitwise_and_3);
      }
    }
  }
  static_assert(group.shared_bytes<256, decltype(all0)> <= 64);
  group.all_reduce(all0, [](auto a, auto b) { return gc::logical_and(a, b); });

  if (lane == 0) {
    matmul_out[0] = all0;
  }
}

extern "C" __global__ void __launch_bounds__(256) matmul_k5(
    const float* __restrict__ matmul_in,
    const float* __restrict__ matmul2_in,
    bool* __restrict__ matmul_out) {
  if (!gc::wait_for_previous_kernel()) return;
  matmul_k5_fusion0(blockIdx.x, matmul_in, matmul2_in, matmul_out);
}

// matmul_k6: 1 block of 256 threads, with 0 bytes of shared memory.
//   matmul_in   bool[1, 1]
//   matmul_out  bool[]

#include "graphc.cuh"

// Map of 1, 1 to a thread.
__device__ __forceinline__ void matmul_k6_fusion0(
    const int tile,
    const bool* __restrict__ matmul_in,
    bool* __restrict__ matmul_out) {
  const int at = tile * 256 + threadIdx.x;
  if (at < 1) {
    const bool matmul_0 = matmul_in[0];
    matmul_out[0] = matmul_0;
  }
}

extern "C" __global__ void __launch_bounds__(256) matmul_k6(
    const bool* __restrict__ matmul_in,
    bool* __restrict__ matmul_out) {
  if (!gc::wait_for_previous_kernel()) return;
  matmul_k6_fusion0(blockIdx.x, matmul_in, matmul_out);
}

// matmul_k7: 2016 blocks of 256 threads, with 147504 bytes of shared memory.
//   a_in        float32[4000, 2056]
//   b_in        float32[4096, 2056]
//   matmul_in   bool[]
//   matmul_out  float32[4000, 4096]

#include "graphc.cuh"
#include "gemm/direct_wgmma.cuh"

// GEMM 4000 x 2056 x 4096, by 3xTF32 wgmma, split in shared memory, in tiles of 64 x 128.
__device__ __forceinline__ void matmul_k7_fusion0(
    const int tile,
    const float* __restrict__ a_in,
    const float* __restrict__ b_in,
    const bool* __restrict__ matmul_in,
    float* __restrict__ matmul_out) {
  if (*matmul_in) return;  // its branch is not taken
  const auto coord = gc::rasterize<int>(tile, 63, 32);
  const int first_row = coord.m * 64, first_column = coord.n * 128;
  using Gemm = gc::DirectWgmmaGemm</*BlockN=*/128, /*Stages=*/3>;
  static_assert(Gemm::shared_bytes == 147504);
  const auto load_a = [&](const int row, const int k) {
    gc::Vector<float, 4> values = {};
    if (row < 4000 && k < 2056) {
      const auto a_0 = gc::load<4>(&a_in[row * 2056 + k]);
      #pragma unroll
      for (int i = 0; i < 4; ++i) {
        values[i] = a_0[i];
      }
    }
    return values;
  };
  const auto a = Gemm::a<4, gc::Major::K>(load_a, first_row);
  const auto load_b = [&](const int column, const int k) {
    gc::Vector<float, 4> values = {};
    if (k < 2056) {
      const auto b_0 = gc::load<4>(&b_in[column * 2056 + k]);
      #pragma unroll
      for (int i = 0; i < 4; ++i) {
        values[i] = b_0[i];
      }
    }
    return values;
  };
  const auto b = Gemm::b<4, gc::Major::K>(load_b, first_column);
  const auto epilogue = [&](int row, int column) {
    const bool is_inside = row < 4000;
    return [&, row, column, is_inside](const gc::Vector<float, 4>& sums) {
      if (is_inside) {
        gc::Vector<float, 4> matmul_0;
        #pragma unroll
        for (int i = 0; i < 4; ++i) {
          matmul_0[i] = sums[i];
        }
        gc::store(&matmul_out[row * 4096 + column], matmul_0);
      }
    };
  };

  Gemm::mainloop(0, a, b, int(0), int(2056));
  Gemm::run_epilogue([&] {
    gc::for_each_overlapped<8, 1>([&](unsigned round) { return Gemm::start_epilogue<4, 0>(epilogue, first_row, first_column, round); });
  });
}

extern "C" __global__ void __launch_bounds__(256, 1) matmul_k7(
    const float* __restrict__ a_in,
    const float* __restrict__ b_in,
    const bool* __restrict__ matmul_in,
    float* __restrict__ matmul_out) {
  if (!gc::wait_for_previous_kernel()) return;
  matmul_k7_fusion0(blockIdx.x, a_in, b_in, matmul_in, matmul_out);
}

// add_relu_k8: 16000 blocks of 256 threads, with 0 bytes of shared memory.
//   c_in        float32[4096]
//   matmul_in   float32[4000, 1]
//   matmul2_in  float32[4096, 1]
//   matmul3_in  float32[4000, 4096]
//   matmul4_in  float32[4000, 4096]
//   matmul5_in  bool[]
//   add_out     float32[4000, 4096]
//   relu_out    float32[4000, 4096]

#include "graphc.cuh"

// Map of 16384000, 4 to a thread.
__device__ __forceinline__ void add_k8_fusion0(
    const int tile,
    const float* __restrict__ c_in,
    const float* __restrict__ matmul_in,
    const float* __restrict__ matmul2_in,
    const float* __restrict__ matmul3_in,
    const float* __restrict__ matmul4_in,
    const bool* __restrict__ matmul5_in,
    float* __restrict__ add_out,
    float* __restrict__ relu_out) {
  const int at = (tile * 256 + threadIdx.x) * 4;
  const bool matmul_0 = matmul5_in[0];
  const auto matmul_1 = gc::load<4>(&matmul3_in[at]);
  const float matmul_2 = matmul_in[at / 4 / 1024];
  const float float16_unit_3 = gc::float16_unit(matmul_2);
  const auto matmul_4 = gc::load<4>(&matmul2_in[at / 4 % 1024 * 4]);
  const auto matmul_7 = gc::load<4>(&matmul4_in[at]);
  const auto c_9 = gc::load<4>(&c_in[at / 4 % 1024 * 4]);
  gc::Vector<float, 4> add_11;
  gc::Vector<float, 4> relu_12;
  #pragma unroll
  for (int i = 0; i < 4; ++i) {
    const float float16_unit_5 = gc::float16_unit(matmul_4[i]);
    const float multiply_6 = matmul_1[i] * gc::minimum(float16_unit_3, float16_unit_5);
    const float where_8 = matmul_0 ? multiply_6 * gc::maximum(float16_unit_3, float16_unit_5) : matmul_7[i];
    const float add_10 = where_8 + c_9[i];
    add_11[i] = add_10;
    relu_12[i] = gc::relu(add_10);
  }
  gc::store(&add_out[at], add_11);
  gc::store(&relu_out[at], relu_12);
}

extern "C" __global__ void __launch_bounds__(256) add_relu_k8(
    const float* __restrict__ c_in,
    const float* __restrict__ matmul_in,
    const float* __restrict__ matmul2_in,
    const float* __restrict__ matmul3_in,
    const float* __restrict__ matmul4_in,
    const bool* __restrict__ matmul5_in,
    float* __restrict__ add_out,
    float* __restrict__ relu_out) {
  if (!gc::wait_for_previous_kernel()) return;
  add_k8_fusion0(blockIdx.x, c_in, matmul_in, matmul2_in, matmul3_in, matmul4_in,
      matmul5_in, add_out, relu_out);
}
