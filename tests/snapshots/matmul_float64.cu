// matmul_k0: 192 blocks of 256 threads, with 34816 bytes of shared memory.
//   a_in        float64[3, 512, 512]
//   b_in        float64[3, 512, 512]
//   matmul_out  float64[3, 512, 512]

#include "graphc.cuh"

// Product 3 of 512 x 512 x 512, in tiles of 64 x 64.
__device__ __forceinline__ void matmul_k0_part0(
    const int tile,
    const double* __restrict__ a_in,
    const double* __restrict__ b_in,
    double* __restrict__ matmul_out) {
  [[maybe_unused]] const int batch = tile / 64;
  const int first_row = tile / 8 % 8 * 64;
  const int first_column = tile % 8 * 64;

  const auto load_a = [&](const int row, const int k) {
    gc::Vector<double, 4> values = {};
    const auto a_0 = gc::load<4>(&a_in[batch * 262144 + row * 512 + k]);
    #pragma unroll
    for (int i = 0; i < 4; ++i) {
      values[i] = a_0[i];
    }
    return values;
  };
  const auto load_b = [&](const int column, const int k) {
    gc::Vector<double, 4> values = {};
    const auto b_0 = gc::load<4>(&b_in[batch * 262144 + k * 512 + column]);
    #pragma unroll
    for (int i = 0; i < 4; ++i) {
      values[i] = b_0[i];
    }
    return values;
  };
  const auto finish = [&](const int row, const int column, const gc::Vector<double, 4>& sums) {
    gc::Vector<double, 4> matmul_0;
    #pragma unroll
    for (int i = 0; i < 4; ++i) {
      matmul_0[i] = sums[i];
    }
    gc::store(&matmul_out[batch * 262144 + row * 512 + column], matmul_0);
  };

  // Two stages: the next panels travel from memory while these are multiplied.
  gc::Panel<double, 64, 16, 4, gc::along_k> a(gc::shared<double>());
  gc::Panel<double, 64, 16, 4, gc::across_k> b(a.end());
  gc::Accumulators<double, 64, 64, 4, 4> sums;
  a.fetch(load_a, first_row, 0);
  b.fetch(load_b, first_column, 0);
  int stage = 0;
  #pragma unroll 1
  for (int next_k = 16; next_k < 528; next_k += 16, stage ^= 1) {
    a.commit(stage);
    b.commit(stage);
    __syncthreads();
    if (next_k < 512) {
      a.fetch(load_a, first_row, next_k);
      b.fetch(load_b, first_column, next_k);
    }
    sums.add_product(a, b, stage);
  }
  sums.deliver<4>(finish, first_row, first_column);
}

extern "C" __global__ void __launch_bounds__(256, 2) matmul_k0(
    const double* __restrict__ a_in,
    const double* __restrict__ b_in,
    double* __restrict__ matmul_out) {
  matmul_k0_part0(blockIdx.x, a_in, b_in, matmul_out);
}
