// greater_while_loop_k0: 2 blocks of 256 threads, with 0 bytes of shared memory.
//   a_in            float32[64, 256]
//   greater_out     bool[]
//   while_loop_out  bool[]

#include "graphc.cuh"

// Map of 1, 1 to a thread.
__device__ __forceinline__ void greater_k0_fusion0(
    const int tile,
    const float* __restrict__ a_in,
    bool* __restrict__ greater_out) {
  const int at = tile * 256 + threadIdx.x;
  if (at < 1) {
    const float a_0 = a_in[1];
    const bool greater_1 = a_0 > 1.0f;
    greater_out[0] = greater_1;
  }
}

// Map of 1, 1 to a thread.
__device__ __forceinline__ void while_loop_k0_fusion1(
    const int tile,
    bool* __restrict__ while_loop_out) {
  const int at = tile * 256 + threadIdx.x;
  if (at < 1) {
    while_loop_out[0] = false;
  }
}

extern "C" __global__ void __launch_bounds__(256) greater_while_loop_k0(
    const float* __restrict__ a_in,
    bool* __restrict__ greater_out,
    bool* __restrict__ while_loop_out) {
  if (!gc::wait_for_previous_kernel()) return;
  if (blockIdx.x < 1) {
    greater_k0_fusion0(blockIdx.x, a_in, greater_out);
  } else {
    while_loop_k0_fusion1(blockIdx.x - 1, while_loop_out);
  }
}

// cond_k1: 1 block of 256 threads, with 0 bytes of shared memory.
//   a_in      float32[64, 256]
//   cond_out  bool[]

#include "graphc.cuh"

// Map of 1, 1 to a thread.
__device__ __forceinline__ void cond_k1_fusion0(
    const int tile,
    const float* __restrict__ a_in,
    bool* __restrict__ cond_out) {
  const int at = tile * 256 + threadIdx.x;
  if (at < 1) {
    const float a_0 = a_in[0];
    const bool greater_1 = a_0 > 0.0f;
    cond_out[0] = greater_1;
  }
}

extern "C" __global__ void __launch_bounds__(256) cond_k1(
    const float* __restrict__ a_in,
    bool* __restrict__ cond_out) {
  if (!gc::wait_for_previous_kernel()) return;
  cond_k1_fusion0(blockIdx.x, a_in, cond_out);
}

// matmul_k2: 128 blocks of 256 threads, with 6144 bytes of shared memory.
//   b_in        float32[256, 256]
//   a_in        float32[64, 256]
//   cond_in     bool[]
//   matmul_out  float32[64, 256]

#include "graphc.cuh"
#include "gemm/direct.cuh"

// GEMM 64 x 256 x 256, by 3xTF32 mma.sync from registers in tiles of 16 x 8.
__device__ __forceinline__ void matmul_k2_fusion0(
    const int tile,
    const float* __restrict__ b_in,
    const float* __restrict__ a_in,
    const bool* __restrict__ cond_in,
    float* __restrict__ matmul_out) {
  if (!*cond_in) return;  // its branch is not taken
  const auto coord = gc::rasterize<int>(tile, 4, 32);
  const int first_row = coord.m * 16, first_column = coord.n * 8;
  using Gemm = gc::DirectGemm<float, /*BlockM=*/16, /*BlockN=*/8, /*WarpM=*/16, /*WarpN=*/8>;
  static_assert(Gemm::shared_bytes == 6144);
  const auto load_a = [&](const int row, const int k) {
    gc::Vector<float, 4> values = {};
    const auto a_0 = gc::load<4>(&a_in[row * 256 + k]);
    #pragma unroll
    for (int i = 0; i < 4; ++i) {
      values[i] = a_0[i];
    }
    return values;
  };
  const auto a = Gemm::a<4, gc::Major::K>(load_a, first_row);
  const auto load_b = [&](const int column, const int k) {
    gc::Vector<float, 1> values = {};
    const float b_0 = b_in[k * 256 + column];
    values[0] = b_0;
    return values;
  };
  const auto b = Gemm::b<1, gc::Major::MN>(load_b, first_column);
  Gemm::A of_a[2];
  Gemm::load_fragments(a, of_a);
  Gemm::B of_b[2];
  Gemm::load_fragments(b, of_b);
  const auto epilogue = [&](int row, int column) {
    return [&, row, column](const gc::Vector<float, 1>& sums) {
      matmul_out[row * 256 + column] = sums[0];
    };
  };
  const auto finish = Gemm::start_epilogue<1, 0>(epilogue, first_row, first_column);  // whose loads travel during the mainloop

  Gemm::mainloop(0, a, b, 256, of_a, of_b);
  Gemm::run_epilogue(finish);
}

extern "C" __global__ void __launch_bounds__(256, 1) matmul_k2(
    const float* __restrict__ b_in,
    const float* __restrict__ a_in,
    const bool* __restrict__ cond_in,
    float* __restrict__ matmul_out) {
  if (!gc::wait_for_previous_kernel()) return;
  matmul_k2_fusion0(blockIdx.x, b_in, a_in, cond_in, matmul_out);
}

// cond_k3: 16 blocks of 256 threads, with 0 bytes of shared memory.
//   a_in       float32[64, 256]
//   cond_in    bool[]
//   matmul_in  float32[64, 256]
//   cond_out   float32[64, 256]

#include "graphc.cuh"

// Map of 16384, 4 to a thread.
__device__ __forceinline__ void cond_k3_fusion0(
    const int tile,
    const float* __restrict__ a_in,
    const bool* __restrict__ cond_in,
    const float* __restrict__ matmul_in,
    float* __restrict__ cond_out) {
  const int at = (tile * 256 + threadIdx.x) * 4;
  const bool cond_0 = cond_in[0];
  const auto matmul_1 = gc::load<4>(&matmul_in[at]);
  const auto a_2 = gc::load<4>(&a_in[at]);
  gc::Vector<float, 4> where_3;
  #pragma unroll
  for (int i = 0; i < 4; ++i) {
    where_3[i] = cond_0 ? matmul_1[i] : a_2[i] * 0.5f;
  }
  gc::store(&cond_out[at], where_3);
}

extern "C" __global__ void __launch_bounds__(256) cond_k3(
    const float* __restrict__ a_in,
    const bool* __restrict__ cond_in,
    const float* __restrict__ matmul_in,
    float* __restrict__ cond_out) {
  if (!gc::wait_for_previous_kernel()) return;
  cond_k3_fusion0(blockIdx.x, a_in, cond_in, matmul_in, cond_out);
}

// while_loop_k4: 17 blocks of 256 threads, with 0 bytes of shared memory.
//   cond_in          float32[64, 256]
//   while_loop_out   bool[]
//   while_loop2_out  bool[]
//   while_loop3_out  float32[64, 256]

#include "graphc.cuh"

// Map of 1, 1 to a thread.
__device__ __forceinline__ void while_loop_k4_fusion0(
    const int tile,
    const float* __restrict__ cond_in,
    bool* __restrict__ while_loop_out,
    bool* __restrict__ while_loop2_out) {
  const int at = tile * 256 + threadIdx.x;
  if (at < 1) {
    const float cond_0 = cond_in[1];
    const bool greater_1 = cond_0 > 1.0f;
    while_loop_out[0] = greater_1;
    while_loop2_out[0] = greater_1;
  }
}

// Map of 16384, 4 to a thread.
__device__ __forceinline__ void while_loop_k4_fusion1(
    const int tile,
    const float* __restrict__ cond_in,
    float* __restrict__ while_loop3_out) {
  const int at = (tile * 256 + threadIdx.x) * 4;
  const auto cond_0 = gc::load<4>(&cond_in[at]);
  gc::Vector<float, 4> stop_gradient_1;
  #pragma unroll
  for (int i = 0; i < 4; ++i) {
    stop_gradient_1[i] = cond_0[i];
  }
  gc::store(&while_loop3_out[at], stop_gradient_1);
}

extern "C" __global__ void __launch_bounds__(256) while_loop_k4(
    const float* __restrict__ cond_in,
    bool* __restrict__ while_loop_out,
    bool* __restrict__ while_loop2_out,
    float* __restrict__ while_loop3_out) {
  if (!gc::wait_for_previous_kernel()) return;
  if (blockIdx.x < 1) {
    while_loop_k4_fusion0(blockIdx.x, cond_in, while_loop_out, while_loop2_out);
  } else {
    while_loop_k4_fusion1(blockIdx.x - 1, cond_in, while_loop3_out);
  }
}

// fault_flag_k5: 1 block of 256 threads, with 0 bytes of shared memory.
//   while_loop_in    bool[]
//   fault_flag_io    int32[]
//   fault_flag_out   int32[]
//   fault_flag2_out  int32[]

#include "graphc.cuh"

// Map of 1, 1 to a thread.
__device__ __forceinline__ void fault_flag_k5_fusion0(
    const int tile,
    const bool* __restrict__ while_loop_in,
    int* __restrict__ fault_flag_io,
    int* __restrict__ fault_flag_out,
    int* __restrict__ fault_flag2_out) {
  const int at = tile * 256 + threadIdx.x;
  if (at < 1) {
    const int fault_flag_0 = fault_flag_io[0];
    const bool while_loop_1 = while_loop_in[0];
    const int where_2 = gc::bitwise_and(fault_flag_0 == 0, while_loop_1) ? 417925791 : fault_flag_0;
    fault_flag_io[0] = where_2;
    fault_flag_out[0] = where_2;
    fault_flag2_out[0] = where_2;
  }
}

extern "C" __global__ void __launch_bounds__(256) fault_flag_k5(
    const bool* __restrict__ while_loop_in,
    int* __restrict__ fault_flag_io,
    int* __restrict__ fault_flag_out,
    int* __restrict__ fault_flag2_out) {
  if (!gc::wait_for_previous_kernel()) return;
  fault_flag_k5_fusion0(blockIdx.x, while_loop_in, fault_flag_io, fault_flag_out,
      fault_flag2_out);
}
