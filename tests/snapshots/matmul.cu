// matmul_relu_k0: 1024 blocks of 256 threads, with 33792 bytes of shared memory.
//   a_in      float32[4000, 520]
//   b_in      float32[4096, 520]
//   relu_out  float32[4000, 4096]

#include "graphc.cuh"

// Product 4000 x 520 x 4096, in tiles of 128 x 128.
__device__ __forceinline__ void matmul_k0_part0(
    const int tile,
    const float* __restrict__ a_in,
    const float* __restrict__ b_in,
    float* __restrict__ relu_out) {
  const int first_row = tile / 32 % 32 * 128;
  const int first_column = tile % 32 * 128;

  const auto load_a = [&](const int row, const int k) {
    gc::Vector<float, 4> values = {};
    if (row < 4000 && k < 520) {
      const auto a_0 = gc::load<4>(&a_in[row * 520 + k]);
      #pragma unroll
      for (int i = 0; i < 4; ++i) {
        values[i] = a_0[i];
      }
    }
    return values;
  };
  const auto load_b = [&](const int column, const int k) {
    gc::Vector<float, 4> values = {};
    if (k < 520) {
      const auto b_0 = gc::load<4>(&b_in[column * 520 + k]);
      #pragma unroll
      for (int i = 0; i < 4; ++i) {
        values[i] = b_0[i];
      }
    }
    return values;
  };
  const auto finish = [&](const int row, const int column, const gc::Vector<float, 4>& sums) {
    if (row < 4000) {
      gc::Vector<float, 4> relu_0;
      #pragma unroll
      for (int i = 0; i < 4; ++i) {
        relu_0[i] = gc::relu(sums[i]);
      }
      gc::store(&relu_out[row * 4096 + column], relu_0);
    }
  };

  // Two stages: the next panels travel from memory while these are multiplied.
  gc::Panel<float, 128, 16, 4, gc::along_k> a(gc::shared<float>());
  gc::Panel<float, 128, 16, 4, gc::along_k> b(a.end());
  gc::Accumulators<float, 128, 128, 8, 8> sums;
  a.fetch(load_a, first_row, 0);
  b.fetch(load_b, first_column, 0);
  int stage = 0;
  #pragma unroll 1
  for (int next_k = 16; next_k < 536; next_k += 16, stage ^= 1) {
    a.commit(stage);
    b.commit(stage);
    __syncthreads();
    if (next_k < 520) {
      a.fetch(load_a, first_row, next_k);
      b.fetch(load_b, first_column, next_k);
    }
    sums.add_product(a, b, stage);
  }
  sums.deliver<4>(finish, first_row, first_column);
}

extern "C" __global__ void __launch_bounds__(256, 1) matmul_relu_k0(
    const float* __restrict__ a_in,
    const float* __restrict__ b_in,
    float* __restrict__ relu_out) {
  matmul_k0_part0(blockIdx.x, a_in, b_in, relu_out);
}
