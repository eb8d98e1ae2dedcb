// lstm_k0: 8 blocks of 256 threads, with 0 bytes of shared memory.
//   lstm_out  float16[32, 512]

#include "graphc.cuh"

// Map of 16384, 8 to a thread.
__device__ __forceinline__ void lstm_k0_fusion0(
    const int tile,
    gc::float16* __restrict__ lstm_out) {
  const int at = (tile * 256 + threadIdx.x) * 8;
  gc::Vector<float, 8> lstm_0;
  #pragma unroll
  for (int i = 0; i < 8; ++i) {
    lstm_0[i] = 0.0f;
  }
  gc::store(&lstm_out[at], lstm_0);
}

extern "C" __global__ void __launch_bounds__(256) lstm_k0(
    gc::float16* __restrict__ lstm_out) {
  if (!gc::wait_for_previous_kernel()) return;
  lstm_k0_fusion0(blockIdx.x, lstm_out);
}

// lstm_k1: 2048 blocks of 256 threads, with 0 bytes of shared memory.
//   x_in      float16[32, 256, 512]
//   lstm_out  float16[8192, 512]

#include "graphc.cuh"

// Map of 4194304, 8 to a thread.
__device__ __forceinline__ void lstm_k1_fusion0(
    const int tile,
    const gc::float16* __restrict__ x_in,
    gc::float16* __restrict__ lstm_out) {
  const int at = (tile * 256 + threadIdx.x) * 8;
  const auto x_0 = gc::load<8>(&x_in[at / 8 / 64 % 32 * 131072 + at / 8 / 2048 * 512 + at / 8 % 64 * 8]);
  gc::Vector<float, 8> lstm_1;
  #pragma unroll
  for (int i = 0; i < 8; ++i) {
    lstm_1[i] = x_0[i];
  }
  gc::store(&lstm_out[at], lstm_1);
}

extern "C" __global__ void __launch_bounds__(256) lstm_k1(
    const gc::float16* __restrict__ x_in,
    gc::float16* __restrict__ lstm_out) {
  if (!gc::wait_for_previous_kernel()) return;
  lstm_k1_fusion0(blockIdx.x, x_in, lstm_out);
}

// lstm_k2: 132 blocks of 384 threads, with 229632 bytes of shared memory.
//   lstm_weight_ih_l0_in  float16[512, 2048]
//   lstm_in               float16[8192, 512]
//   lstm_out              float16[8192, 2048]

#include "graphc.cuh"
#include "gemm/wgmma.cuh"

// GEMM 8192 x 512 x 2048, by wgmma in tiles of 128 x 128.
__device__ __forceinline__ void lstm_k2_fusion0(
    const int tile,
    const gc::float16* __restrict__ lstm_weight_ih_l0_in,
    const gc::float16* __restrict__ lstm_in,
    gc::float16* __restrict__ lstm_out,
    const gc::TensorMap& a_map,
    const gc::TensorMap& b_map) {
  using Gemm = gc::WgmmaGemm<gc::float16, /*BlockM=*/128, /*BlockN=*/128, gc::Major::K, gc::Major::MN, /*Planes=*/1,
                             /*Stages=*/6, /*ClusterM=*/2, /*Gathers=*/false, gc::Schedule::Pingpong>;
  static_assert(Gemm::shared_bytes <= 229632);
  Gemm::init_pipeline();
  if (Gemm::is_producer()) {
    // One thread keeps the pipeline full, and runs ahead into the next tile during the epilogue.
    Gemm::Producer producer;
    if (threadIdx.x != 0) return;
    for (int next = tile; next < 1024; next += 132) {
      const auto coord = gc::rasterize<int>(next, 64, 16);
      const int first_row = coord.m * 128, first_column = coord.n * 128;
      for (int step = 0; step < 8; ++step) {
        const int k = step * 64;
        producer.acquire(32768);
        producer.tma_load_a(0, gc::TiledOperand{a_map, 0}, first_row, k);
        producer.tma_load_b(0, gc::TiledOperand{b_map, 0}, first_column, k);
      }
    }
    producer.tail();
  } else {
    Gemm::Consumer consumer;
    for (int next = tile; next < 1024; next += 132) {
      if (!consumer.takes_turn(8)) continue;
      const auto coord = gc::rasterize<int>(next, 64, 16);
      const int first_row = coord.m * 128, first_column = coord.n * 128;
      const auto epilogue = [&](int row, int column) {
        return [&, row, column](const gc::Vector<float, 8>& sums) {
          gc::Vector<float, 8> lstm_0;
          #pragma unroll
          for (int i = 0; i < 8; ++i) {
            lstm_0[i] = sums[i];
          }
          gc::store(&lstm_out[row * 2048 + column], lstm_0);
        };
      };
      consumer.mainloop(8);
      consumer.run_epilogue<gc::float16, 8, 1>(epilogue, first_row, first_column);
    }
  }
}

extern "C" __global__ void __cluster_dims__(2) __launch_bounds__(384, 1) lstm_k2(
    const gc::float16* __restrict__ lstm_weight_ih_l0_in,
    const gc::float16* __restrict__ lstm_in,
    gc::float16* __restrict__ lstm_out,
    const __grid_constant__ gc::TensorMap a_map,
    const __grid_constant__ gc::TensorMap b_map) {
  if (!gc::wait_for_previous_kernel()) return;
  lstm_k2_fusion0(blockIdx.x, lstm_weight_ih_l0_in, lstm_in, lstm_out, a_map, b_map);
}

// lstm_k3: 128 blocks of 256 threads, with 24576 bytes of shared memory.
//   lstm_weight_hh_l0_in  float16[512, 2048]
//   lstm_bias_ih_l0_in    float16[2048]
//   lstm_bias_hh_l0_in    float16[2048]
//   lstm_in               float16[32, 512]
//   lstm2_in              float16[8192, 2048]
//   lstm_out              uint8[32768]
//   lstm2_out             float16[32, 512]
//   lstm3_out             float16[32, 512]
//   lstm4_out             float16[256, 32, 512]

#include "graphc.cuh"
#include "loops/persistent.cuh"
#include "gemm/direct.cuh"

// Persistent loop of 256 steps, on a grid of 128 blocks, with 1 barrier in a step.
__device__ __forceinline__ void lstm_k3_fusion0(
    const int tile,
    const gc::float16* __restrict__ lstm_weight_hh_l0_in,
    const gc::float16* __restrict__ lstm_bias_ih_l0_in,
    const gc::float16* __restrict__ lstm_bias_hh_l0_in,
    const gc::float16* __restrict__ lstm_in,
    const gc::float16* __restrict__ lstm2_in,
    uint8_t* lstm_out,
    gc::float16* lstm2_out,
    gc::float16* lstm3_out,
    gc::float16* lstm4_out) {
  gc::GridBarrier<128> barrier;
  gc::float16* lstm_now = lstm2_out;  // float16[32, 512]
  gc::float16* lstm_next = gc::place<gc::float16>(lstm_out, 0, 16384);  // float16[32, 512]
  gc::float16* const lstm_1_now = lstm3_out;  // float16[32, 512]
  gc::Fragment<gc::float16, 1> b_held0[2];
  gc::Fragment<gc::float16, 1> b2_held1[2];
  gc::Fragment<gc::float16, 1> b3_held2[2];
  gc::Fragment<gc::float16, 1> b4_held3[2];
  gc::Cached<gc::float16, 1> lstm_5_held4;
  gc::Cached<gc::float16, 1> lstm_bias_ih_l0_held5;
  gc::Cached<gc::float16, 1> lstm_bias_hh_l0_held6;
  gc::Cached<gc::float16, 1> lstm_1_held7;
  gc::Cached<gc::float16, 1> lstm_5_held8;
  gc::Cached<gc::float16, 1> lstm_bias_ih_l0_held9;
  gc::Cached<gc::float16, 1> lstm_bias_hh_l0_held10;
  gc::Cached<gc::float16, 1> lstm_5_held11;
  gc::Cached<gc::float16, 1> lstm_bias_ih_l0_held12;
  gc::Cached<gc::float16, 1> lstm_bias_hh_l0_held13;
  gc::Cached<gc::float16, 1> lstm_5_held14;
  gc::Cached<gc::float16, 1> lstm_bias_ih_l0_held15;
  gc::Cached<gc::float16, 1> lstm_bias_hh_l0_held16;
  [[maybe_unused]] bool is_first = true;
  [[maybe_unused]] int advance;  // from this step's slices to the next one's

  // GEMM 32 x 512 x 512, by mma.sync from registers in tiles of 16 x 8, and 3 more beside it.
  const auto lstm_stage = [&](
      const int tile,
      const int* __restrict__ step_now,
      const gc::float16* __restrict__ lstm_weight_hh_l0_all,
      const gc::float16* __restrict__ lstm_bias_ih_l0_all,
      const gc::float16* __restrict__ lstm_bias_hh_l0_all,
      const gc::float16* __restrict__ lstm_5_slice,
      gc::float16* __restrict__ lstm_now,
      gc::float16* __restrict__ lstm_1_now,
      gc::float16* __restrict__ lstm_next,
      gc::float16* __restrict__ lstm_slice) GC_ALWAYS {
    const auto coord = gc::rasterize<int>(tile, 2, 64);
    const int first_row = coord.m * 16, first_column = coord.n * 8;
    using Gemm = gc::DirectGemm<gc::float16, /*BlockM=*/16, /*BlockN=*/8, /*WarpM=*/16, /*WarpN=*/8>;
    static_assert(4 * Gemm::shared_bytes == 24576);
    const auto load_a = [&](const int row, const int k) {
      return gc::load_pairs(true, &lstm_now[row * 512 + k]);
    };
    const auto a = Gemm::a<8, gc::Major::K>(load_a, first_row);
    const auto load_b = [&](const int column, const int k) {
      gc::Vector<float, 1> values = {};
      const float lstm_weight_hh_l0_0 = float(lstm_weight_hh_l0_all[k * 2048 + column]);
      values[0] = lstm_weight_hh_l0_0;
      return values;
    };
    const auto b = Gemm::b<1, gc::Major::MN>(load_b, first_column);
    const auto load_b2 = [&](const int column, const int k) {
      gc::Vector<float, 1> values = {};
      const float lstm_weight_hh_l0_0 = float(lstm_weight_hh_l0_all[k * 2048 + column + 512]);
      values[0] = lstm_weight_hh_l0_0;
      return values;
    };
    const auto b2 = Gemm::b<1, gc::Major::MN>(load_b2, first_column);
    const auto load_b3 = [&](const int column, const int k) {
      gc::Vector<float, 1> values = {};
      const float lstm_weight_hh_l0_0 = float(lstm_weight_hh_l0_all[k * 2048 + column + 1024]);
      values[0] = lstm_weight_hh_l0_0;
      return values;
    };
    const auto b3 = Gemm::b<1, gc::Major::MN>(load_b3, first_column);
    const auto load_b4 = [&](const int column, const int k) {
      gc::Vector<float, 1> values = {};
      const float lstm_weight_hh_l0_0 = float(lstm_weight_hh_l0_all[k * 2048 + column + 1536]);
      values[0] = lstm_weight_hh_l0_0;
      return values;
    };
    const auto b4 = Gemm::b<1, gc::Major::MN>(load_b4, first_column);
    Gemm::A of_a[2];
    Gemm::load_fragments(a, of_a);
    if (is_first) Gemm::load_fragments(b, b_held0);
    if (is_first) Gemm::load_fragments(b2, b2_held1);
    if (is_first) Gemm::load_fragments(b3, b3_held2);
    if (is_first) Gemm::load_fragments(b4, b4_held3);
    const auto epilogue = [&](int row, int column) {
      const float lstm_5_0 = lstm_5_held4.ahead(is_first, &lstm_5_slice[row * 2048 + column + 512], advance * 65536)[0];
      const float lstm_bias_ih_l0_1 = lstm_bias_ih_l0_held5.once(is_first, &lstm_bias_ih_l0_all[column + 512])[0];
      const float lstm_bias_hh_l0_2 = lstm_bias_hh_l0_held6.once(is_first, &lstm_bias_hh_l0_all[column + 512])[0];
      const float lstm_1_4 = lstm_1_held7.once(is_first, &lstm_1_now[row * 512 + column])[0];
      const float lstm_5_5 = lstm_5_held8.ahead(is_first, &lstm_5_slice[row * 2048 + column], advance * 65536)[0];
      const float lstm_bias_ih_l0_6 = lstm_bias_ih_l0_held9.once(is_first, &lstm_bias_ih_l0_all[column])[0];
      const float lstm_bias_hh_l0_7 = lstm_bias_hh_l0_held10.once(is_first, &lstm_bias_hh_l0_all[column])[0];
      const float lstm_5_9 = lstm_5_held11.ahead(is_first, &lstm_5_slice[row * 2048 + column + 1024], advance * 65536)[0];
      const float lstm_bias_ih_l0_10 = lstm_bias_ih_l0_held12.once(is_first, &lstm_bias_ih_l0_all[column + 1024])[0];
      const float lstm_bias_hh_l0_11 = lstm_bias_hh_l0_held13.once(is_first, &lstm_bias_hh_l0_all[column + 1024])[0];
      const float lstm_5_14 = lstm_5_held14.ahead(is_first, &lstm_5_slice[row * 2048 + column + 1536], advance * 65536)[0];
      const float lstm_bias_ih_l0_15 = lstm_bias_ih_l0_held15.once(is_first, &lstm_bias_ih_l0_all[column + 1536])[0];
      const float lstm_bias_hh_l0_16 = lstm_bias_hh_l0_held16.once(is_first, &lstm_bias_hh_l0_all[column + 1536])[0];
      return [&, row, column, lstm_5_0, lstm_bias_ih_l0_1, lstm_bias_hh_l0_2, lstm_1_4, lstm_5_5, lstm_bias_ih_l0_6, lstm_bias_hh_l0_7, lstm_5_9, lstm_bias_ih_l0_10, lstm_bias_hh_l0_11, lstm_5_14, lstm_bias_ih_l0_15, lstm_bias_hh_l0_16](const gc::Vector<float, 1>& sums, const gc::Vector<float, 1>& sums1, const gc::Vector<float, 1>& sums2, const gc::Vector<float, 1>& sums3) {
        const float add_3 = lstm_5_0 + lstm_bias_ih_l0_1 + (gc::cast<gc::float16>(sums1[0]) + lstm_bias_hh_l0_2);
        const float add_8 = lstm_5_5 + lstm_bias_ih_l0_6 + (gc::cast<gc::float16>(sums[0]) + lstm_bias_hh_l0_7);
        const float add_12 = lstm_5_9 + lstm_bias_ih_l0_10 + (gc::cast<gc::float16>(sums2[0]) + lstm_bias_hh_l0_11);
        const float lstm_13 = gc::sigmoid(add_3) * lstm_1_4 + gc::sigmoid(add_8) * gc::tanh(add_12);
        const float add_17 = lstm_5_14 + lstm_bias_ih_l0_15 + (gc::cast<gc::float16>(sums3[0]) + lstm_bias_hh_l0_16);
        const float lstm_18 = gc::sigmoid(add_17) * gc::tanh(gc::cast<gc::float16>(lstm_13));
        lstm_1_now[row * 512 + column] = lstm_13;
        lstm_1_held7.elements[0] = lstm_13;
        lstm_next[row * 512 + column] = lstm_18;
        lstm_slice[row * 512 + column] = lstm_18;
      };
    };
    const auto finish = Gemm::start_epilogue<1, 0, 1, 2, 3>(epilogue, first_row, first_column);  // whose loads travel during the mainloop

    Gemm::mainloop(0, a, b, 512, of_a, b_held0);
    Gemm::mainloop(1, a, b2, 512, of_a, b2_held1);
    Gemm::mainloop(2, a, b3, 512, of_a, b3_held2);
    Gemm::mainloop(3, a, b4, 512, of_a, b4_held3);
    Gemm::run_epilogue(finish);
  };

  const auto run_step = [&](const int position) GC_ALWAYS {
    advance = position < 255 ? 1 : 0;
    gc::for_each_tile<128, 0, 128, 128>(
        lstm_stage,
        &position, lstm_weight_hh_l0_in, lstm_bias_ih_l0_in,
        lstm_bias_hh_l0_in, lstm2_in + position * int64_t(65536), lstm_now,
        lstm_1_now, lstm_next, lstm4_out + position * int64_t(16384));
    barrier.sync();
    gc::swap(lstm_now, lstm_next);
    is_first = false;
  };

  gc::copy<128>(lstm_now, lstm_in, 16384);
  gc::copy<128>(lstm_1_now, lstm_in, 16384);
  barrier.sync();
  run_step(0);  // on its own, so that no branch on `is_first` holds up the other steps' loads
  #pragma unroll 1
  for (int position = 1; position < 256; ++position) run_step(position);
}

extern "C" __global__ void __launch_bounds__(256, 1) lstm_k3(
    const gc::float16* __restrict__ lstm_weight_hh_l0_in,
    const gc::float16* __restrict__ lstm_bias_ih_l0_in,
    const gc::float16* __restrict__ lstm_bias_hh_l0_in,
    const gc::float16* __restrict__ lstm_in,
    const gc::float16* __restrict__ lstm2_in,
    uint8_t* lstm_out,
    gc::float16* lstm2_out,
    gc::float16* lstm3_out,
    gc::float16* lstm4_out) {
  lstm_k3_fusion0(blockIdx.x, lstm_weight_hh_l0_in, lstm_bias_ih_l0_in, lstm_bias_hh_l0_in,
      lstm_in, lstm2_in, lstm_out, lstm2_out, lstm3_out, lstm4_out);
}

// lstm_k4: 2048 blocks of 256 threads, with 0 bytes of shared memory.
//   lstm_in   float16[256, 32, 512]
//   lstm_out  float16[32, 256, 512]

#include "graphc.cuh"

// Map of 4194304, 8 to a thread.
__device__ __forceinline__ void lstm_k4_fusion0(
    const int tile,
    const gc::float16* __restrict__ lstm_in,
    gc::float16* __restrict__ lstm_out) {
  const int at = (tile * 256 + threadIdx.x) * 8;
  const auto lstm_0 = gc::load<8>(&lstm_in[at / 8 / 64 % 256 * 16384 + at / 8 / 16384 * 512 + at / 8 % 64 * 8]);
  gc::Vector<float, 8> lstm_1;
  #pragma unroll
  for (int i = 0; i < 8; ++i) {
    lstm_1[i] = lstm_0[i];
  }
  gc::store(&lstm_out[at], lstm_1);
}

extern "C" __global__ void __launch_bounds__(256) lstm_k4(
    const gc::float16* __restrict__ lstm_in,
    gc::float16* __restrict__ lstm_out) {
  if (!gc::wait_for_previous_kernel()) return;
  lstm_k4_fusion0(blockIdx.x, lstm_in, lstm_out);
}
