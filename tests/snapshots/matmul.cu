// matmul_k0: 8125 blocks of 256 threads, with 0 bytes of shared memory.
//   a_in         float32[4000, 2056]
//   matmul_out   float32[4000, 2080]
//   matmul2_out  float32[4000, 2080]

#include "graphc.cuh"

// Map of 8320000, 4 to a thread.
__device__ __forceinline__ void matmul_k0_fusion0(
    const int tile,
    const float* __restrict__ a_in,
    float* __restrict__ matmul_out,
    float* __restrict__ matmul2_out) {
  const int at = (tile * 256 + threadIdx.x) * 4;
  const bool value_0 = gc::within(at / 4 % 520, 514);
  const auto a_1 = gc::load_if<4>(gc::within(at / 4 % 520, 514), &a_in[at / 4 / 520 * 2056 + at / 4 % 520 * 4]);
  gc::Vector<float, 4> tf32_high_4;
  gc::Vector<float, 4> tf32_low_5;
  #pragma unroll
  for (int i = 0; i < 4; ++i) {
    const float overlay_2 = value_0 ? a_1[i] : 0.0f;
    const float tf32_high_3 = gc::tf32_high(overlay_2);
    tf32_high_4[i] = tf32_high_3;
    tf32_low_5[i] = gc::tf32_low(overlay_2, tf32_high_3);
  }
  gc::store(&matmul_out[at], tf32_high_4);
  gc::store(&matmul2_out[at], tf32_low_5);
}

extern "C" __global__ void __launch_bounds__(256) matmul_k0(
    const float* __restrict__ a_in,
    float* __restrict__ matmul_out,
    float* __restrict__ matmul2_out) {
  if (!gc::wait_for_previous_kernel()) return;
  matmul_k0_fusion0(blockIdx.x, a_in, matmul_out, matmul2_out);
}

// matmul_k1: 8320 blocks of 256 threads, with 0 bytes of shared memory.
//   b_in         float32[4096, 2056]
//   matmul_out   float32[4096, 2080]
//   matmul2_out  float32[4096, 2080]

#include "graphc.cuh"

// Map of 8519680, 4 to a thread.
__device__ __forceinline__ void matmul_k1_fusion0(
    const int tile,
    const float* __restrict__ b_in,
    float* __restrict__ matmul_out,
    float* __restrict__ matmul2_out) {
  const int at = (tile * 256 + threadIdx.x) * 4;
  const bool value_0 = gc::within(at / 4 % 520, 514);
  const auto b_1 = gc::load_if<4>(gc::within(at / 4 % 520, 514), &b_in[at / 4 / 520 * 2056 + at / 4 % 520 * 4]);
  gc::Vector<float, 4> tf32_high_4;
  gc::Vector<float, 4> tf32_low_5;
  #pragma unroll
  for (int i = 0; i < 4; ++i) {
    const float overlay_2 = value_0 ? b_1[i] : 0.0f;
    const float tf32_high_3 = gc::tf32_high(overlay_2);
    tf32_high_4[i] = tf32_high_3;
    tf32_low_5[i] = gc::tf32_low(overlay_2, tf32_high_3);
  }
  gc::store(&matmul_out[at], tf32_high_4);
  gc::store(&matmul2_out[at], tf32_low_5);
}

extern "C" __global__ void __launch_bounds__(256) matmul_k1(
    const float* __restrict__ b_in,
    float* __restrict__ matmul_out,
    float* __restrict__ matmul2_out) {
  if (!gc::wait_for_previous_kernel()) return;
  matmul_k1_fusion0(blockIdx.x, b_in, matmul_out, matmul2_out);
}

// matmul_add_relu_k2: 132 blocks of 384 threads, with 229632 bytes of shared memory.
//   c_in        float32[4096]
//   matmul_in   float32[4000, 2080]
//   matmul2_in  float32[4000, 2080]
//   matmul3_in  float32[4096, 2080]
//   matmul4_in  float32[4096, 2080]
//   add_out     float32[4000, 4096]
//   relu_out    float32[4000, 4096]

#include "graphc.cuh"
#include "gemm/wgmma.cuh"

// GEMM 4000 x 2056 x 4096, by 3xTF32 wgmma in tiles of 128 x 128.
__device__ __forceinline__ void matmul_k2_fusion0(
    const int tile,
    const float* __restrict__ c_in,
    const float* __restrict__ matmul_in,
    const float* __restrict__ matmul2_in,
    const float* __restrict__ matmul3_in,
    const float* __restrict__ matmul4_in,
    float* __restrict__ add_out,
    float* __restrict__ relu_out,
    const gc::TensorMap& a_map,
    const gc::TensorMap& b_map,
    const gc::TensorMap& a_low_map,
    const gc::TensorMap& b_low_map) {
  using Gemm = gc::WgmmaGemm<float, /*BlockM=*/128, /*BlockN=*/128, gc::Major::K, gc::Major::K, /*Planes=*/2,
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
      for (int step = 0; step < 65; ++step) {
        const int k = step * 32;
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
        if (!is_inside) row = column = 0;
        const auto c_0 = gc::load<4>(&c_in[column]);
        return [&, row, column, is_inside, c_0](const gc::Vector<float, 4>& sums) {
          if (is_inside) {
            gc::Vector<float, 4> add_2;
            gc::Vector<float, 4> relu_3;
            #pragma unroll
            for (int i = 0; i < 4; ++i) {
              const float add_1 = sums[i] + c_0[i];
              add_2[i] = add_1;
              relu_3[i] = gc::relu(add_1);
            }
            gc::store(&add_out[row * 4096 + column], add_2);
            gc::store(&relu_out[row * 4096 + column], relu_3);
          }
        };
      };
      consumer.mainloop(65);
      consumer.run_epilogue<float, 4, 1>(epilogue, first_row, first_column);
    }
  }
}

extern "C" __global__ void __cluster_dims__(2) __launch_bounds__(384, 1) matmul_add_relu_k2(
    const float* __restrict__ c_in,
    const float* __restrict__ matmul_in,
    const float* __restrict__ matmul2_in,
    const float* __restrict__ matmul3_in,
    const float* __restrict__ matmul4_in,
    float* __restrict__ add_out,
    float* __restrict__ relu_out,
    const __grid_constant__ gc::TensorMap a_map,
    const __grid_constant__ gc::TensorMap b_map,
    const __grid_constant__ gc::TensorMap a_low_map,
    const __grid_constant__ gc::TensorMap b_low_map) {
  if (!gc::wait_for_previous_kernel()) return;
  matmul_k2_fusion0(blockIdx.x, c_in, matmul_in, matmul2_in, matmul3_in, matmul4_in,
      add_out, relu_out, a_map, b_map, a_low_map, b_low_map);
}
