// conv2d_0_k0: 132 blocks of 384 threads, with 229632 bytes of shared memory.
//   a_in              bfloat16[64, 28, 28, 128]
//   conv2d_0_in       bfloat16[256, 1152]
//   conv2d_0_bias_in  bfloat16[256]
//   conv2d_0_out      bfloat16[64, 28, 28, 256]

#include "graphc.cuh"
#include "gemm/wgmma.cuh"

// GEMM 50176 x 1152 x 256, by wgmma in tiles of 128 x 128.
__device__ __forceinline__ void conv2d_0_k0_fusion0(
    const int tile,
    const gc::bfloat16* __restrict__ a_in,
    const gc::bfloat16* __restrict__ conv2d_0_in,
    const gc::bfloat16* __restrict__ conv2d_0_bias_in,
    gc::bfloat16* __restrict__ conv2d_0_out,
    const gc::TensorMap& a_map,
    const gc::TensorMap& b_map) {
  using Gemm = gc::WgmmaGemm<gc::bfloat16, /*BlockM=*/128, /*BlockN=*/128, gc::Major::K, gc::Major::K, /*Planes=*/1,
                             /*Stages=*/6, /*ClusterM=*/2, /*Gathers=*/false, gc::Schedule::Pingpong>;
  static_assert(Gemm::shared_bytes <= 229632);
  using WindowsA = gc::Im2colOperand</*Channels=*/128,
      gc::WindowAxis</*Windows=*/28, /*Taps=*/3, /*Lower=*/-1, /*Stride=*/1, /*Dilation=*/1>,
      gc::WindowAxis</*Windows=*/28, /*Taps=*/3, /*Lower=*/-1, /*Stride=*/1, /*Dilation=*/1>>;
  Gemm::init_pipeline();
  if (Gemm::is_producer()) {
    // One thread keeps the pipeline full, and runs ahead into the next tile during the epilogue.
    Gemm::Producer producer;
    if (threadIdx.x != 0) return;
    for (int next = tile; next < 784; next += 132) {
      const auto coord = gc::rasterize<int>(next, 392, 2);
      const int first_row = coord.m * 128, first_column = coord.n * 128;
      for (int step = 0; step < 18; ++step) {
        const int k = step * 64;
        producer.acquire(32768);
        producer.tma_load_a(0, WindowsA{a_map}, first_row, k);
        producer.tma_load_b(0, gc::TiledOperand{b_map, 0}, first_column, k);
      }
    }
    producer.tail();
  } else {
    Gemm::Consumer consumer;
    for (int next = tile; next < 784; next += 132) {
      if (!consumer.takes_turn(18)) continue;
      const auto coord = gc::rasterize<int>(next, 392, 2);
      const int first_row = coord.m * 128, first_column = coord.n * 128;
      const auto epilogue = [&](int row, int column) {
        const auto conv2d_0_bias_0 = gc::load<8>(&conv2d_0_bias_in[column]);
        return [&, row, column, conv2d_0_bias_0](const gc::Vector<float, 8>& sums) {
          gc::Vector<float, 8> conv2d_0_1;
          #pragma unroll
          for (int i = 0; i < 8; ++i) {
            conv2d_0_1[i] = gc::relu(sums[i] + conv2d_0_bias_0[i]);
          }
          gc::store(&conv2d_0_out[row * 256 + column], conv2d_0_1);
        };
      };
      consumer.mainloop(18);
      consumer.run_epilogue<gc::bfloat16, 8, 1>(epilogue, first_row, first_column);
    }
  }
}

extern "C" __global__ void __cluster_dims__(2) __launch_bounds__(384, 1) conv2d_0_k0(
    const gc::bfloat16* __restrict__ a_in,
    const gc::bfloat16* __restrict__ conv2d_0_in,
    const gc::bfloat16* __restrict__ conv2d_0_bias_in,
    gc::bfloat16* __restrict__ conv2d_0_out,
    const __grid_constant__ gc::TensorMap a_map,
    const __grid_constant__ gc::TensorMap b_map) {
  if (!gc::wait_for_previous_kernel()) return;
  conv2d_0_k0_fusion0(blockIdx.x, a_in, conv2d_0_in, conv2d_0_bias_in, conv2d_0_out, a_map,
      b_map);
}

// conv2d_0_k1: 144 blocks of 256 threads, with 0 bytes of shared memory.
//   conv2d_0_weight_in  bfloat16[256, 128, 3, 3]
//   conv2d_0_out        bfloat16[256, 3, 3, 128]

#include "graphc.cuh"

// Map of 294912, 8 to a thread.
__device__ __forceinline__ void conv2d_0_k1_fusion0(
    const int tile,
    const gc::bfloat16* __restrict__ conv2d_0_weight_in,
    gc::bfloat16* __restrict__ conv2d_0_out) {
  const int at = (tile * 256 + threadIdx.x) * 8;
  gc::Vector<float, 8> conv2d_0_1;
  #pragma unroll
  for (int i = 0; i < 8; ++i) {
    const float conv2d_0_weight_0 = float(conv2d_0_weight_in[at / 8 / 144 * 1152 + at / 8 % 16 * 72 + i * 9 + at / 8 / 16 % 9]);
    conv2d_0_1[i] = conv2d_0_weight_0;
  }
  gc::store(&conv2d_0_out[at], conv2d_0_1);
}

extern "C" __global__ void __launch_bounds__(256) conv2d_0_k1(
    const gc::bfloat16* __restrict__ conv2d_0_weight_in,
    gc::bfloat16* __restrict__ conv2d_0_out) {
  if (!gc::wait_for_previous_kernel()) return;
  conv2d_0_k1_fusion0(blockIdx.x, conv2d_0_weight_in, conv2d_0_out);
}
