// matmul_add_relu_k0: 1024 blocks of 256 threads, with 33792 bytes of shared memory.
//   a_in      float32[4000, 2056]
//   b_in      float32[4096, 2056]
//   c_in      float32[4096]
//   add_out   float32[4000, 4096]
//   relu_out  float32[4000, 4096]

#include "graphc.cuh"
#include "gemm/fma.cuh"

// GEMM 4000 x 2056 x 4096, by FMA in tiles of 128 x 128.
__device__ __forceinline__ void matmul_k0_fusion0(
    const int tile,
    const float* __restrict__ a_in,
    const float* __restrict__ b_in,
    const float* __restrict__ c_in,
    float* __restrict__ add_out,
    float* __restrict__ relu_out) {
  const auto coord = gc::rasterize<int>(tile, 32, 32);
  const int first_row = coord.m * 128, first_column = coord.n * 128;
  const int first_k = 0;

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

  // Double buffering: the next tiles of A and B travel from memory while these are multiplied.
  gc::FmaOperandTile<float, 128, 16, 4, gc::Major::K> a(gc::shared<float>());
  gc::FmaOperandTile<float, 128, 16, 4, gc::Major::K> b(a.end());
  gc::FmaGemm<float, /*BlockM=*/128, /*BlockN=*/128, /*BlockK=*/16, /*ThreadM=*/8, /*ThreadN=*/8> gemm;
  static_assert(a.shared_bytes + b.shared_bytes <= 33792 && gemm.shared_bytes <= 33792);
  const auto fetch = [&](const int step) {
    // Past the end it fetches the last tiles again, which costs less than a branch.
    const int k = first_k + gc::minimum<int>(step, 128) * 16;
    a.load_global(load_a, first_row, k);
    b.load_global(load_b, first_column, k);
  };
  int stage = 0;
  // The fetch comes before the barrier, or the compiler would put it off until it is needed.
  const auto advance = [&](const int step) {
    a.store_shared(stage);
    b.store_shared(stage);
    fetch(step + 1);
    __syncthreads();
  };
  const auto mainloop = [&](const int first, const int end) {
  #pragma unroll 1
    for (int step = first; step < end; ++step) {
      gemm.multiply_all_but_last(a, b, stage);
      stage ^= 1;
      advance(step + 1);
      gemm.multiply_last(a, b, stage);
    }
  };
  fetch(0);
  advance(0);
  gemm.prologue(a, b);
  // Blocked summation: a long running sum would lose accuracy. The totals are rarely touched, and stay in local memory.
  volatile float totals[gemm.count];
  gemm.for_each([&](int n, float&) { totals[n] = 0; });
  #pragma unroll 1
  for (int first = 0; first < 129; first += 64) {
    mainloop(first, gc::minimum<int>(first + 64, 129));
    gemm.for_each([&](int n, float& sum) { totals[n] = totals[n] + sum, sum = 0; });
  }
  gemm.for_each([&](int n, float& sum) { sum = totals[n]; });
  gemm.run_epilogue<4>(epilogue, first_row, first_column);
}

extern "C" __global__ void __launch_bounds__(256, 2) matmul_add_relu_k0(
    const float* __restrict__ a_in,
    const float* __restrict__ b_in,
    const float* __restrict__ c_in,
    float* __restrict__ add_out,
    float* __restrict__ relu_out) {
  if (!gc::wait_for_previous_kernel()) return;
  matmul_k0_fusion0(blockIdx.x, a_in, b_in, c_in, add_out, relu_out);
}
