// pool_k0: 129 blocks of 256 threads, with 33792 bytes of shared memory.
//   pool_out              float32[1, 1000]
//   x_in                  float32[1, 2000, 77]
//   pool_input_weight_in  float32[77, 1000]
//   pool2_out             float32[2000, 1000]

#include "graphc.cuh"
#include "gemm/fma.cuh"

// Map of 1000, 4 to a thread.
__device__ __forceinline__ void pool_k0_fusion0(
    const int tile,
    float* __restrict__ pool_out) {
  const int at = (tile * 256 + threadIdx.x) * 4;
  if (at < 1000) {
    gc::Vector<float, 4> pool_0;
    #pragma unroll
    for (int i = 0; i < 4; ++i) {
      pool_0[i] = 0.0f;
    }
    gc::store(&pool_out[at], pool_0);
  }
}

// GEMM 2000 x 77 x 1000, by FMA in tiles of 128 x 128.
__device__ __forceinline__ void pool_k0_fusion1(
    const int tile,
    const float* __restrict__ x_in,
    const float* __restrict__ pool_input_weight_in,
    float* __restrict__ pool2_out) {
  const auto coord = gc::rasterize<int>(tile, 16, 8);
  const int first_row = coord.m * 128, first_column = coord.n * 128;
  const int first_k = 0;

  const auto load_a = [&](const int row, const int k) {
    gc::Vector<float, 1> values = {};
    if (row < 2000 && k < 77) {
      const float x_0 = x_in[row * 77 + k];
      values[0] = x_0;
    }
    return values;
  };
  const auto load_b = [&](const int column, const int k) {
    gc::Vector<float, 4> values = {};
    if (column < 1000 && k < 77) {
      const auto pool_input_weight_0 = gc::load<4>(&pool_input_weight_in[k * 1000 + column]);
      #pragma unroll
      for (int i = 0; i < 4; ++i) {
        values[i] = pool_input_weight_0[i];
      }
    }
    return values;
  };
  const auto epilogue = [&](int row, int column) {
    const bool is_inside = row < 2000 && column < 1000;
    return [&, row, column, is_inside](const gc::Vector<float, 4>& sums) {
      if (is_inside) {
        gc::Vector<float, 4> pool_0;
        #pragma unroll
        for (int i = 0; i < 4; ++i) {
          pool_0[i] = sums[i];
        }
        gc::store(&pool2_out[row * 1000 + column], pool_0);
      }
    };
  };

  // Double buffering: the next tiles of A and B travel from memory while these are multiplied.
  gc::FmaOperandTile<float, 128, 16, 1, gc::Major::K> a(gc::shared<float>());
  gc::FmaOperandTile<float, 128, 16, 4, gc::Major::MN> b(a.end());
  gc::FmaGemm<float, /*BlockM=*/128, /*BlockN=*/128, /*BlockK=*/16, /*ThreadM=*/8, /*ThreadN=*/8> gemm;
  static_assert(a.shared_bytes + b.shared_bytes <= 33792 && gemm.shared_bytes <= 33792);
  const auto fetch = [&](const int step) {
    // Past the end it fetches the last tiles again, which costs less than a branch.
    const int k = first_k + gc::minimum<int>(step, 4) * 16;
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
  mainloop(0, 5);
  gemm.run_epilogue<4>(epilogue, first_row, first_column);
}

extern "C" __global__ void __launch_bounds__(256, 1) pool_k0(
    float* __restrict__ pool_out,
    const float* __restrict__ x_in,
    const float* __restrict__ pool_input_weight_in,
    float* __restrict__ pool2_out) {
  if (!gc::wait_for_previous_kernel()) return;
  if (blockIdx.x < 1) {
    pool_k0_fusion0(blockIdx.x, pool_out);
  } else {
    pool_k0_fusion1(blockIdx.x - 1, x_in, pool_input_weight_in, pool2_out);
  }
}

// pool_k1: 125 blocks of 256 threads, with 8064 bytes of shared memory.
//   pool_weight_in  float32[1000, 1000]
//   pool_bias_in    float32[1000]
//   pool_in         float32[1, 1000]
//   pool2_in        float32[2000, 1000]
//   pool_out        uint8[20224]
//   pool2_out       float32[2000, 1, 1000]

#include "graphc.cuh"
#include "loops/persistent.cuh"
#include "loops/mailbox.cuh"

// Persistent loop of 2000 steps, on a grid of 125 blocks that mail each other the carry, with no barrier in a step.
__device__ __forceinline__ void pool_k1_fusion0(
    const int tile,
    const float* __restrict__ pool_weight_in,
    const float* __restrict__ pool_bias_in,
    const float* __restrict__ pool_in,
    const float* __restrict__ pool2_in,
    uint8_t* pool_out,
    float* pool2_out) {
  gc::GridBarrier<125> barrier;
  gc::Mailbox<float, 1000> pool_next(gc::place<uint64_t>(pool_out, 4096), gc::place<float>(gc::shared<char>(), 0));
  static_assert(0 + pool_next.shared_bytes == 8064);
  gc::Cached<float, 1> pool_weight_held0[8][4];
  gc::Cached<float, 1> pool_3_held1;
  gc::Cached<float, 1> pool_bias_held2;
  [[maybe_unused]] bool is_first = true;
  [[maybe_unused]] int advance;  // from this step's slices to the next one's

  // 1000 rows of 1000, 32 threads to each.
  const auto pool_stage = [&](
      const int tile,
      const float* __restrict__ pool_weight_all,
      const float* __restrict__ pool_bias_all,
      const float* __restrict__ pool_3_slice,
      float* __restrict__ pool_now,
      const gc::Mailbox<float, 1000> pool_next,
      float* __restrict__ pool_slice) GC_ALWAYS {
    const gc::ThreadGroup</*Lanes=*/32, /*Stride=*/1> group = {};
    const int lane = group.lane();
    [[maybe_unused]] const int row = tile * 8 + group.index();
    const float pool_2 = pool_now[row];
    const float pool_3_3 = pool_3_held1.ahead(is_first, &pool_3_slice[row], advance * 1000)[0];
    const float pool_bias_4 = pool_bias_held2.once(is_first, &pool_bias_all[row])[0];

    float sum0 = 0.0f;
    #pragma unroll
    for (int step = 0; step < 8; ++step) {
      [[maybe_unused]] const int at = step * 128 + lane * 4;
      if (at < 1000) {
        const auto pool_0 = gc::load<4>(&pool_now[at]);
        #pragma unroll
        for (int i = 0; i < 4; ++i) {
          const float pool_weight_1 = pool_weight_held0[step][i].once(is_first, &pool_weight_all[at * 1000 + i * 1000 + row])[0];
          sum0 = gc::add(sum0, pool_0[i] * pool_weight_1);
        }
      }
    }
    static_assert(group.shared_bytes<256, decltype(sum0)> <= 0);
    group.all_reduce(sum0, [](auto a, auto b) { return gc::add(a, b); });

    if (lane == 0) {
      const float pool_5 = 0.9f * pool_2 + 0.1f * gc::tanh(sum0 + (pool_3_3 + pool_bias_4));
      pool_next[row] = pool_5;
      pool_slice[row] = pool_5;
    }
  };

  const auto run_step = [&](const int position) GC_ALWAYS {
    advance = position < 1999 ? 1 : 0;
    gc::for_each_tile<125, 0, 125, 125>(
        pool_stage,
        pool_weight_in, pool_bias_in, pool2_in + position * int64_t(1000),
        pool_next.now(), pool_next, pool2_out + position * int64_t(1000));
    pool_next.receive();
    __syncthreads();
    is_first = false;
  };

  pool_next.open(pool_in);
  barrier.sync();
  run_step(0);  // on its own, so that no branch on `is_first` holds up the other steps' loads
  #pragma unroll 1
  for (int position = 1; position < 2000; ++position) run_step(position);
}

extern "C" __global__ void __launch_bounds__(256, 1) pool_k1(
    const float* __restrict__ pool_weight_in,
    const float* __restrict__ pool_bias_in,
    const float* __restrict__ pool_in,
    const float* __restrict__ pool2_in,
    uint8_t* pool_out,
    float* pool2_out) {
  pool_k1_fusion0(blockIdx.x, pool_weight_in, pool_bias_in, pool_in, pool2_in, pool_out,
      pool2_out);
}

// pool_k2: 1954 blocks of 256 threads, with 0 bytes of shared memory.
//   pool_in   float32[2000, 1, 1000]
//   pool_out  float32[1, 2000, 1000]

#include "graphc.cuh"

// Map of 2000000, 4 to a thread.
__device__ __forceinline__ void pool_k2_fusion0(
    const int tile,
    const float* __restrict__ pool_in,
    float* __restrict__ pool_out) {
  const int at = (tile * 256 + threadIdx.x) * 4;
  if (at < 2000000) {
    const auto pool_0 = gc::load<4>(&pool_in[at]);
    gc::Vector<float, 4> pool_1;
    #pragma unroll
    for (int i = 0; i < 4; ++i) {
      pool_1[i] = pool_0[i];
    }
    gc::store(&pool_out[at], pool_1);
  }
}

extern "C" __global__ void __launch_bounds__(256) pool_k2(
    const float* __restrict__ pool_in,
    float* __restrict__ pool_out) {
  if (!gc::wait_for_previous_kernel()) return;
  pool_k2_fusion0(blockIdx.x, pool_in, pool_out);
}
