// matmul_k0: 384 blocks of 256 threads, with 131072 bytes of shared memory.
//   a_in        float64[3, 1024, 1024]
//   b_in        float64[3, 1024, 1024]
//   matmul_out  float64[3, 1024, 1024]

#include "graphc.cuh"
#include "gemm/mma.cuh"

// GEMM 3 of 1024 x 1024 x 1024, by mma.sync in tiles of 128 x 64.
__device__ __forceinline__ void matmul_k0_fusion0(
    const int tile,
    const double* __restrict__ a_in,
    const double* __restrict__ b_in,
    double* __restrict__ matmul_out) {
  [[maybe_unused]] const int batch = tile / 128;
  const auto coord = gc::rasterize<int>(tile % 128, 8, 16);
  const int first_row = coord.m * 128, first_column = coord.n * 64;
  const auto epilogue = [&](int row, int column) {
    return [&, row, column](const gc::Vector<double, 2>& sums) {
      gc::Vector<double, 2> matmul_0;
      #pragma unroll
      for (int i = 0; i < 2; ++i) {
        matmul_0[i] = sums[i];
      }
      gc::store(&matmul_out[batch * 1048576 + row * 1024 + column], matmul_0);
    };
  };

  using Gemm = gc::MmaGemm<double, /*BlockM=*/128, /*BlockN=*/64, /*WarpsM=*/4, gc::Major::K, gc::Major::MN, /*Planes=*/1, /*Stages=*/4>;
  static_assert(Gemm::shared_bytes <= 131072);
  Gemm gemm;
  gemm.mainloop(64, [&](const int stage, const int step) {
    const int k = step * 16;
    Gemm::a(stage, 0).load<1024, 1024, 1024>(a_in + batch * 1048576, first_row, k);
    Gemm::b(stage, 0).load<1024, 1024, 1024>(b_in + batch * 1048576, first_column, k);
  });
  gemm.run_epilogue<double, 2, 1>(epilogue, first_row, first_column);
}

extern "C" __global__ void __launch_bounds__(256, 1) matmul_k0(
    const double* __restrict__ a_in,
    const double* __restrict__ b_in,
    double* __restrict__ matmul_out) {
  if (!gc::wait_for_previous_kernel()) return;
  matmul_k0_fusion0(blockIdx.x, a_in, b_in, matmul_out);
}
