// matmul_k0: 128 blocks of 384 threads, with 229632 bytes of shared memory.
//   a_in        float16[2048, 2048]
//   b_in        float16[2048, 2048]
//   matmul_out  float16[2048, 2048]

#include "graphc.cuh"
#include "gemm/wgmma.cuh"

// GEMM 2048 x 2048 x 2048, by wgmma in tiles of 128 x 256.
__device__ __forceinline__ void matmul_k0_fusion0(
    const int tile,
    const gc::float16* __restrict__ a_in,
    const gc::float16* __restrict__ b_in,
    gc::float16* __restrict__ matmul_out,
    const gc::TensorMap& a_map,
    const gc::TensorMap& b_map) {
  using Gemm = gc::WgmmaGemm<gc::float16, /*BlockM=*/128, /*BlockN=*/256, gc::Major::K, gc::Major::MN, /*Planes=*/1,
                             /*Stages=*/4, /*ClusterM=*/2, /*Gathers=*/false, gc::Schedule::Cooperative>;
  static_assert(Gemm::shared_bytes <= 229632);
  Gemm::init_pipeline();
  if (Gemm::is_producer()) {
    // One thread keeps the pipeline full, and runs ahead into the next tile during the epilogue.
    Gemm::Producer producer;
    if (threadIdx.x != 0) return;
    for (int next = tile; next < 128; next += 128) {
      const auto coord = gc::rasterize<int>(next, 16, 8);
      const int first_row = coord.m * 128, first_column = coord.n * 256;
      for (int step = 0; step < 32; ++step) {
        const int k = step * 64;
        producer.acquire(49152);
        producer.tma_load_a(0, gc::TiledOperand{a_map, 0}, first_row, k);
        producer.tma_load_b(0, gc::TiledOperand{b_map, 0}, first_column, k);
      }
    }
    producer.tail();
  } else {
    Gemm::Consumer consumer;
    for (int next = tile; next < 128; next += 128) {
      const auto coord = gc::rasterize<int>(next, 16, 8);
      const int first_row = coord.m * 128, first_column = coord.n * 256;
      const auto epilogue = [&](int row, int column) {
        return [&, row, column](const gc::Vector<float, 8>& sums) {
          gc::Vector<float, 8> matmul_0;
          #pragma unroll
          for (int i = 0; i < 8; ++i) {
            matmul_0[i] = sums[i];
          }
          gc::store(&matmul_out[row * 2048 + column], matmul_0);
        };
      };
      consumer.mainloop(32);
      consumer.run_epilogue<gc::float16, 8, 1>(epilogue, first_row, first_column);
    }
  }
}

extern "C" __global__ void __cluster_dims__(2) __launch_bounds__(384, 1) matmul_k0(
    const gc::float16* __restrict__ a_in,
    const gc::float16* __restrict__ b_in,
    gc::float16* __restrict__ matmul_out,
    const __grid_constant__ gc::TensorMap a_map,
    const __grid_constant__ gc::TensorMap b_map) {
  if (!gc::wait_for_previous_kernel()) return;
  matmul_k0_fusion0(blockIdx.x, a_in, b_in, matmul_out, a_map, b_map);
}
