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

// conv2d_0_k1: 256 blocks of 256 threads, with 2608 bytes of shared memory.
//   conv2d_0_weight_in  bfloat16[256, 128, 3, 3]
//   conv2d_0_out        bfloat16[256, 3, 3, 128]

#include "graphc.cuh"
#include "staged_stores.cuh"

// Transposing map of 2304 x 128, through shared memory.
__device__ __forceinline__ void conv2d_0_k1_fusion0(
    const int tile,
    const gc::bfloat16* __restrict__ conv2d_0_weight_in,
    gc::bfloat16* __restrict__ conv2d_0_out) {
  gc::bfloat16* const conv2d_0_out_staged = reinterpret_cast<gc::bfloat16*>(gc::shared<char>() + 0);
  const int first_row = tile / 1 * 9, first_column = tile % 1 * 140;
  const int first = first_row * 128 + first_column;
  const int rows = gc::minimum<int>(2304 - first_row, 9), columns = gc::minimum<int>(128 - first_column, 140);
  // Neighbouring threads take neighbouring rows. Those beyond the edge repeat its elements, so no test parts the loads.
  if (threadIdx.x < 252) {
    const int own_row = gc::minimum<int>(threadIdx.x % 9, rows - 1);
    const int row = first_row + own_row;
    #pragma unroll 5
    for (int step = 0; step < 5; ++step) {
      const int column = step * 28 + threadIdx.x / 9;
      const int slot = unsigned(first) % 8 + own_row * 144 + column;
      const int at = first_column + gc::minimum(column, columns - 1);
      const float conv2d_0_weight_0 = float(conv2d_0_weight_in[row / 9 * 1152 + at * 9 + row % 9]);
      conv2d_0_out_staged[slot] = conv2d_0_weight_0;
    }
  }
  __syncthreads();
  gc::store_runs</*Width=*/8, /*Longest=*/140, /*StagedPitch=*/144>(conv2d_0_out, conv2d_0_out_staged, first, int(128), rows, columns);
}

extern "C" __global__ void __launch_bounds__(256) conv2d_0_k1(
    const gc::bfloat16* __restrict__ conv2d_0_weight_in,
    gc::bfloat16* __restrict__ conv2d_0_out) {
  if (!gc::wait_for_previous_kernel()) return;
  conv2d_0_k1_fusion0(blockIdx.x, conv2d_0_weight_in, conv2d_0_out);
}
