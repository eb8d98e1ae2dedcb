// matmul_add_relu_k0: 132 blocks of 384 threads, with 229632 bytes of shared memory.
//   a_in      float32[4000, 2056]
//   b_in      float32[4096, 2056]
//   c_in      float32[4096]
//   add_out   float32[4000, 4096]
//   relu_out  float32[4000, 4096]

#include "graphc.cuh"
#include "gemm/wgmma.cuh"

// GEMM 4000 x 2056 x 4096, by wgmma in tiles of 128 x 256.
__device__ __forceinline__ void matmul_k0_fusion0(
    const int tile,
    const float* __restrict__ a_in,
    const float* __restrict__ b_in,
    const float* __restrict__ c_in,
    float* __restrict__ add_out,
    float* __restrict__ relu_out,
    const gc::TensorMap& a_map,
    const gc::TensorMap& b_map) {
  using Gemm = gc::WgmmaGemm<float, /*BlockM=*/128, /*BlockN=*/256, gc::Major::K, gc::Major::K, /*Planes=*/1,
                             /*Stages=*/4, /*ClusterM=*/2, /*Gathers=*/false, gc::Schedule::Cooperative>;
  static_assert(Gemm::shared_bytes <= 229632);
  Gemm::init_pipeline();
  if (Gemm::is_producer()) {
    // One thread keeps the pipeline full, and runs ahead into the next tile during the epilogue.
    Gemm::Producer producer;
    if (threadIdx.x != 0) return;
    for (int next = tile; next < 512; next += 132) {
      const auto coord = gc::rasterize<int>(next, 32, 16);
      const int first_row = coord.m * 128, first_column = coord.n * 256;
      for (int step = 0; step < 65; ++step) {
        const int k = step * 32;
        producer.acquire(49152);
        producer.tma_load_a(0, gc::TiledOperand{a_map, 0}, first_row, k);
        producer.tma_load_b(0, gc::TiledOperand{b_map, 0}, first_column, k);
      }
    }
    producer.tail();
  } else {
    Gemm::Consumer consumer;
    for (int next = tile; next < 512; next += 132) {
      const auto coord = gc::rasterize<int>(next, 32, 16);
      const int first_row = coord.m * 128, first_column = coord.n * 256;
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

extern "C" __global__ void __cluster_dims__(2) __launch_bounds__(384, 1) matmul_add_relu_k0(
    const float* __restrict__ a_in,
    const float* __restrict__ b_in,
    const float* __restrict__ c_in,
    float* __restrict__ add_out,
    float* __restrict__ relu_out,
    const __grid_constant__ gc::TensorMap a_map,
    const __grid_constant__ gc::TensorMap b_map) {
  if (!gc::wait_for_previous_kernel()) return;
  matmul_k0_fusion0(blockIdx.x, a_in, b_in, c_in, add_out, relu_out, a_map, b_map);
}
