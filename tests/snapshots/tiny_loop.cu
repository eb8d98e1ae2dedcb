// getitem_k0: 1 block of 256 threads, with 0 bytes of shared memory.
//   a_in         float32[1000, 8, 16]
//   getitem_out  float32[1, 8, 16]

#include "graphc.cuh"

// Map of 128, 1 to a thread.
__device__ __forceinline__ void getitem_k0_fusion0(
    const int tile,
    const float* __restrict__ a_in,
    float* __restrict__ getitem_out) {
  const int at = tile * 256 + threadIdx.x;
  if (at < 128) {
    const float a_0 = a_in[at];
    getitem_out[at] = a_0;
  }
}

extern "C" __global__ void __launch_bounds__(256) getitem_k0(
    const float* __restrict__ a_in,
    float* __restrict__ getitem_out) {
  if (!gc::wait_for_previous_kernel()) return;
  getitem_k0_fusion0(blockIdx.x, a_in, getitem_out);
}

// scan_k1: 1 block of 256 threads, with 5632 bytes of shared memory.
//   a_in        float32[1000, 8, 16]
//   b_in        float32[16, 16]
//   getitem_in  float32[1, 8, 16]
//   scan_out    uint8[1]
//   scan2_out   float32[8, 16]
//   scan3_out   float32[1000]

#include "graphc.cuh"
#include "loops/persistent.cuh"
#include "gemm/direct.cuh"

// Persistent loop of 1000 steps, on one block, with 2 barriers in a step.
__device__ __forceinline__ void scan_k1_fusion0(
    const int tile,
    const float* __restrict__ a_in,
    const float* __restrict__ b_in,
    const float* __restrict__ getitem_in,
    uint8_t* scan_out,
    float* scan2_out,
    float* scan3_out) {
  gc::BlockBarrier barrier;
  float* const getitem_now = gc::place<float>(gc::shared<char>(), 5120, 128);  // float32[8, 16]
  float* const add_now = gc::place<float>(gc::shared<char>(), 4608, 128);  // float32[8, 16]
  gc::Fragment<float, 1> b_held0[1];
  gc::Cached<float, 2> a_held1;
  [[maybe_unused]] bool is_first = true;
  [[maybe_unused]] int advance;  // from this step's slices to the next one's

  // GEMM 8 x 16 x 16, by 3xTF32 mma.sync from registers in tiles of 16 x 32.
  const auto matmul_stage = [&](
      const int tile,
      const int* __restrict__ step_now,
      const float* __restrict__ b_all,
      const float* __restrict__ a_slice,
      float* __restrict__ getitem_now,
      float* __restrict__ add_now) GC_ALWAYS {
    const auto coord = gc::rasterize<int>(tile, 1, 1);
    const int first_row = coord.m * 16, first_column = coord.n * 32;
    using Gemm = gc::DirectGemm<float, /*BlockM=*/16, /*BlockN=*/32, /*WarpM=*/16, /*WarpN=*/8>;
    static_assert(Gemm::shared_bytes == 4608);
    const auto load_a = [&](const int row, const int k) {
      gc::Vector<float, 4> values = {};
      if (row < 8 && k < 16) {
        const auto getitem_0 = gc::load<4>(&getitem_now[row * 16 + k]);
        #pragma unroll
        for (int i = 0; i < 4; ++i) {
          values[i] = getitem_0[i];
        }
      }
      return values;
    };
    const auto a = Gemm::a<4, gc::Major::K>(load_a, first_row);
    const auto load_b = [&](const int column, const int k) {
      gc::Vector<float, 1> values = {};
      if (column < 16 && k < 16) {
        const float b_0 = b_all[k * 16 + column];
        values[0] = b_0;
      }
      return values;
    };
    const auto b = Gemm::b<1, gc::Major::MN>(load_b, first_column);
    Gemm::A of_a[1];
    Gemm::load_fragments(a, of_a);
    if (is_first) Gemm::load_fragments(b, b_held0);
    const auto epilogue = [&](int row, int column) {
      const bool is_inside = row < 8 && column < 16;
      if (!is_inside) row = column = 0;
      const auto a_0 = a_held1.ahead(is_first, &a_slice[row * 16 + column], advance * 128);
      return [&, row, column, is_inside, a_0](const gc::Vector<float, 2>& sums) {
        if (is_inside) {
          gc::Vector<float, 2> add_1;
          #pragma unroll
          for (int i = 0; i < 2; ++i) {
            add_1[i] = sums[i] + a_0[i];
          }
          gc::store(&add_now[row * 16 + column], add_1);
        }
      };
    };
    const auto finish = Gemm::start_epilogue<2, 0>(epilogue, first_row, first_column);  // whose loads travel during the mainloop

    Gemm::mainloop(0, a, b, 16, of_a, b_held0);
    Gemm::run_epilogue(finish);
  };

  // 1 rows of 128, 16 threads to each.
  const auto max_stage = [&](
      const int tile,
      float* __restrict__ getitem_now,
      float* __restrict__ max_slice) GC_ALWAYS {
    const gc::ThreadGroup</*Lanes=*/16, /*Stride=*/1> group = {};
    const int lane = group.lane();
    // Threads past the end repeat the last row or column, since all must reach the barriers, and store nothing.
    const int wanted = tile * 16 + group.index();
    const bool is_live = wanted < 1;
    [[maybe_unused]] const int row = is_live ? wanted : 0;

    float max0 = -gc::infinity;
    #pragma unroll
    for (int step = 0; step < 2; ++step) {
      [[maybe_unused]] const int at = step * 64 + lane * 4;
      const auto getitem_0 = gc::load<4>(&getitem_now[at]);
      #pragma unroll
      for (int i = 0; i < 4; ++i) {
        max0 = gc::maximum(max0, getitem_0[i]);
      }
    }
    static_assert(group.shared_bytes<256, decltype(max0)> <= 0);
    group.all_reduce(max0, [](auto a, auto b) { return gc::maximum(a, b); });

    if (lane == 0 && is_live) {
      max_slice[0] = max0;
    }
  };

  // 8 rows of 16, 8 threads to each.
  const auto softmax_stage = [&](
      const int tile,
      float* __restrict__ add_now,
      float* __restrict__ getitem_now) GC_ALWAYS {
    const gc::ThreadGroup</*Lanes=*/8, /*Stride=*/1> group = {};
    const int lane = group.lane();
    // Threads past the end repeat the last row or column, since all must reach the barriers, and store nothing.
    const int wanted = tile * 32 + group.index();
    const bool is_live = wanted < 8;
    [[maybe_unused]] const int row = is_live ? wanted : 7;

    float add_0_kept[2];
    float max0 = -gc::infinity;
    #pragma unroll
    for (int step = 0; step < 2; ++step) {
      [[maybe_unused]] const int at = step * 8 + lane;
      const float add_0 = add_now[row * 16 + at];
      add_0_kept[step] = add_0;
      max0 = gc::maximum(max0, add_0);
    }
    static_assert(group.shared_bytes<256, decltype(max0)> <= 0);
    group.all_reduce(max0, [](auto a, auto b) { return gc::maximum(a, b); });

    float exp_1_kept[2];
    float sum1 = 0.0f;
    #pragma unroll
    for (int step = 0; step < 2; ++step) {
      [[maybe_unused]] const int at = step * 8 + lane;
      const float exp_1 = gc::exp(add_0_kept[step] - max0);
      exp_1_kept[step] = exp_1;
      sum1 = gc::add(sum1, exp_1);
    }
    static_assert(group.shared_bytes<256, decltype(sum1)> <= 0);
    group.all_reduce(sum1, [](auto a, auto b) { return gc::add(a, b); });

    const float divide_2 = 1.0f / sum1;
    #pragma unroll
    for (int step = 0; step < 2; ++step) {
      [[maybe_unused]] const int at = step * 8 + lane;
      if (is_live) {
        getitem_now[row * 16 + at] = exp_1_kept[step] * divide_2;
      }
    }
  };

  const auto run_step = [&](const int position) GC_ALWAYS {
    advance = position < 999 ? 1 : 0;
    gc::for_each_tile<1, 0, 1, 1>(
        matmul_stage,
        &position, b_in, a_in + position * int64_t(128),
        getitem_now, add_now);
    gc::for_each_tile<1, 0, 1, 1>(
        max_stage,
        getitem_now, scan3_out + position * int64_t(1));
    barrier.sync();
    gc::for_each_tile<1, 0, 1, 1>(
        softmax_stage,
        add_now, getitem_now);
    barrier.sync();
    is_first = false;
  };

  gc::copy<1>(getitem_now, getitem_in, 128);
  barrier.sync();
  run_step(0);  // on its own, so that no branch on `is_first` holds up the other steps' loads
  #pragma unroll 1
  for (int position = 1; position < 1000; ++position) run_step(position);
  gc::copy<1>(scan2_out, getitem_now, 128);
}

extern "C" __global__ void __launch_bounds__(256, 1) scan_k1(
    const float* __restrict__ a_in,
    const float* __restrict__ b_in,
    const float* __restrict__ getitem_in,
    uint8_t* scan_out,
    float* scan2_out,
    float* scan3_out) {
  scan_k1_fusion0(blockIdx.x, a_in, b_in, getitem_in, scan_out, scan2_out, scan3_out);
}
