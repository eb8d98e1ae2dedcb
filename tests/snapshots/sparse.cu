// fault_flag_table_table_weight_update_k0: 1096 blocks of 256 threads, with 16384 bytes of shared memory.
//   ids_in                   int32[4096, 16]
//   fault_flag_out           bool[1, 8, 1, 1]
//   table_weight_in          float32[10000000, 64]
//   table_out                float32[4096, 1, 64]
//   table_weight_update_out  int64[65536]

#include "graphc.cuh"
#include "sort/merge_sort.cuh"

// 8 rows of 8192, 256 threads to each.
__device__ __forceinline__ void fault_flag_k0_fusion0(
    const int tile,
    const int* __restrict__ ids_in,
    bool* __restrict__ fault_flag_out) {
  const gc::ThreadGroup</*Lanes=*/256, /*Stride=*/1> group = {};
  const int lane = group.lane();
  [[maybe_unused]] const int row = tile * 1 + group.index();

  bool any0 = false;
  #pragma unroll
  for (int step = 0; step < 8; ++step) {
    [[maybe_unused]] const int at = step * 1024 + lane * 4;
    const auto ids_0 = gc::load<4>(&ids_in[row * 8192 + at]);
    #pragma unroll
    for (int i = 0; i < 4; ++i) {
      any0 = gc::logical_or(any0, gc::bitwise_or(ids_0[i] < 0, ids_0[i] >= 10000000));
    }
  }
  static_assert(group.shared_bytes<256, decltype(any0)> <= 64);
  group.all_reduce(any0, [](auto a, auto b) { return gc::logical_or(a, b); });

  if (lane == 0) {
    fault_flag_out[row] = any0;
  }
}

// 262144 columns of 16, 4 threads to each.
__device__ __forceinline__ void table_k0_fusion1(
    const int tile,
    const int* __restrict__ ids_in,
    const float* __restrict__ table_weight_in,
    float* __restrict__ table_out) {
  const gc::ThreadGroup</*Lanes=*/4, /*Stride=*/64> group = {};
  const int lane = group.lane();
  [[maybe_unused]] const int row = tile * 256 + group.index() * 4;

  auto sum0 = gc::Vector<float, 4>::of(0.0f);
  #pragma unroll
  for (int step = 0; step < 4; ++step) {
    [[maybe_unused]] const int at = step * 4 + lane;
    const int ids_0 = ids_in[row / 4 / 16 * 16 + at];
    const int checked_index_1 = gc::checked_index<int>(ids_0, int64_t(0), int64_t(10000000));
    const auto table_weight_2 = gc::load<4>(&table_weight_in[checked_index_1 * 64 + row / 4 % 16 * 4]);
    #pragma unroll
    for (int i = 0; i < 4; ++i) {
      sum0[i] = gc::add(sum0[i], table_weight_2[i]);
    }
  }
  static_assert(group.shared_bytes<256, decltype(sum0)> <= 8192);
  group.all_reduce(sum0, [](auto a, auto b) { return gc::add(a, b); });

  if (lane == 0) {
    gc::Vector<float, 4> table_3;
    #pragma unroll
    for (int i = 0; i < 4; ++i) {
      table_3[i] = sum0[i];
    }
    gc::store(&table_out[row], table_3);
  }
}

// Sort of 65536 keys, from runs of 1 to runs of 1024.
__device__ __forceinline__ void table_weight_update_k0_fusion2(
    const int tile,
    const int* __restrict__ ids_in,
    int64_t* __restrict__ table_weight_update_out) {
  const auto key = [&](const int at) {
    gc::Vector<int64_t, 1> values;
    const int ids_0 = ids_in[at];
    const int checked_index_1 = gc::checked_index<int>(ids_0, int64_t(0), int64_t(10000000));
    const int64_t bitwise_left_shift_2 = gc::bitwise_left_shift(gc::cast<int64_t>(checked_index_1), int64_t(39));
    values[0] = gc::bitwise_or(bitwise_left_shift_2, int64_t(at));
  return values;
  };
  static_assert(gc::block_sort_shared_bytes<1024> == 16384);
  gc::block_sort<1024, 65536>(table_weight_update_out, key, tile);
}

extern "C" __global__ void __launch_bounds__(256) fault_flag_table_table_weight_update_k0(
    const int* __restrict__ ids_in,
    bool* __restrict__ fault_flag_out,
    const float* __restrict__ table_weight_in,
    float* __restrict__ table_out,
    int64_t* __restrict__ table_weight_update_out) {
  if (!gc::wait_for_previous_kernel()) return;
  if (blockIdx.x < 8) {
    fault_flag_k0_fusion0(blockIdx.x, ids_in, fault_flag_out);
  } else if (blockIdx.x < 1032) {
    table_k0_fusion1(blockIdx.x - 8, ids_in, table_weight_in, table_out);
  } else {
    table_weight_update_k0_fusion2(blockIdx.x - 1032, ids_in, table_weight_update_out);
  }
}

// fault_flag_mean_table_weight_update_k1: 289 blocks of 256 threads, with 64 bytes of shared memory.
//   fault_flag_in            bool[1, 8, 1, 1]
//   fault_flag_io            int32[]
//   fault_flag_out           int32[]
//   fault_flag2_out          int32[]
//   table_in                 float32[4096, 1, 64]
//   mean_out                 float32[1, 32, 1, 1]
//   table_weight_update_in   int64[65536]
//   table_weight_update_out  int64[65536]

#include "graphc.cuh"
#include "sort/merge_sort.cuh"

// 1 rows of 8, 1 threads to each.
__device__ __forceinline__ void fault_flag_k1_fusion0(
    const int tile,
    const bool* __restrict__ fault_flag_in,
    int* __restrict__ fault_flag_io,
    int* __restrict__ fault_flag_out,
    int* __restrict__ fault_flag2_out) {
  const gc::ThreadGroup</*Lanes=*/1, /*Stride=*/1> group = {};
  const int lane = group.lane();
  // Threads past the end repeat the last row or column, since all must reach the barriers, and store nothing.
  const int wanted = tile * 256 + group.index();
  const bool is_live = wanted < 1;
  [[maybe_unused]] const int row = is_live ? wanted : 0;

  const auto fault_flag_0 = gc::load<8>(&fault_flag_in[0]);
  bool any0 = false;
  #pragma unroll
  for (int step = 0; step < 1; ++step) {
    [[maybe_unused]] const int at = step * 8 + lane * 8;
    #pragma unroll
    for (int i = 0; i < 8; ++i) {
      any0 = gc::logical_or(any0, fault_flag_0[i]);
    }
  }
  static_assert(group.shared_bytes<256, decltype(any0)> <= 0);
  group.all_reduce(any0, [](auto a, auto b) { return gc::logical_or(a, b); });

  if (lane == 0 && is_live) {
    const int fault_flag_1 = fault_flag_io[0];
    const int where_2 = gc::bitwise_and(fault_flag_1 == 0, any0) ? 2038034240 : fault_flag_1;
    fault_flag_io[0] = where_2;
    fault_flag_out[0] = where_2;
    fault_flag2_out[0] = where_2;
  }
}

// 32 rows of 8192, 256 threads to each.
__device__ __forceinline__ void mean_k1_fusion1(
    const int tile,
    const float* __restrict__ table_in,
    float* __restrict__ mean_out) {
  const gc::ThreadGroup</*Lanes=*/256, /*Stride=*/1> group = {};
  const int lane = group.lane();
  [[maybe_unused]] const int row = tile * 1 + group.index();

  float sum0 = 0.0f;
  #pragma unroll
  for (int step = 0; step < 8; ++step) {
    [[maybe_unused]] const int at = step * 1024 + lane * 4;
    const auto table_0 = gc::load<4>(&table_in[row * 8192 + at]);
    #pragma unroll
    for (int i = 0; i < 4; ++i) {
      sum0 = gc::add(sum0, gc::square(table_0[i]));
    }
  }
  static_assert(group.shared_bytes<256, decltype(sum0)> <= 64);
  group.all_reduce(sum0, [](auto a, auto b) { return gc::add(a, b); });

  if (lane == 0) {
    mean_out[row] = sum0;
  }
}

// Sort of 65536 keys, from runs of 1024 to runs of 8192.
__device__ __forceinline__ void table_weight_update_k1_fusion2(
    const int tile,
    const int64_t* __restrict__ table_weight_update_in,
    int64_t* __restrict__ table_weight_update_out) {
  const auto key = [&](const int at) {
    gc::Vector<int64_t, 1> values;
    const int64_t table_weight_update_0 = table_weight_update_in[at];
    values[0] = table_weight_update_0;
  return values;
  };
  gc::merge_runs</*Run=*/1024, /*Ways=*/8, 65536>(table_weight_update_out, key, int(tile * 256 + threadIdx.x));
}

extern "C" __global__ void __launch_bounds__(256) fault_flag_mean_table_weight_update_k1(
    const bool* __restrict__ fault_flag_in,
    int* __restrict__ fault_flag_io,
    int* __restrict__ fault_flag_out,
    int* __restrict__ fault_flag2_out,
    const float* __restrict__ table_in,
    float* __restrict__ mean_out,
    const int64_t* __restrict__ table_weight_update_in,
    int64_t* __restrict__ table_weight_update_out) {
  if (!gc::wait_for_previous_kernel()) return;
  if (blockIdx.x < 1) {
    fault_flag_k1_fusion0(blockIdx.x, fault_flag_in, fault_flag_io, fault_flag_out,
        fault_flag2_out);
  } else if (blockIdx.x < 33) {
    mean_k1_fusion1(blockIdx.x - 1, table_in, mean_out);
  } else {
    table_weight_update_k1_fusion2(blockIdx.x - 33, table_weight_update_in,
        table_weight_update_out);
  }
}

// mean_table_weight_update_k2: 257 blocks of 256 threads, with 0 bytes of shared memory.
//   mean_in                  float32[1, 32, 1, 1]
//   mean_out                 float32[]
//   table_weight_update_in   int64[65536]
//   table_weight_update_out  int64[65536]

#include "graphc.cuh"
#include "sort/merge_sort.cuh"

// 1 rows of 32, 8 threads to each.
__device__ __forceinline__ void mean_k2_fusion0(
    const int tile,
    const float* __restrict__ mean_in,
    float* __restrict__ mean_out) {
  const gc::ThreadGroup</*Lanes=*/8, /*Stride=*/1> group = {};
  const int lane = group.lane();
  // Threads past the end repeat the last row or column, since all must reach the barriers, and store nothing.
  const int wanted = tile * 32 + group.index();
  const bool is_live = wanted < 1;
  [[maybe_unused]] const int row = is_live ? wanted : 0;

  float sum0 = 0.0f;
  #pragma unroll
  for (int step = 0; step < 1; ++step) {
    [[maybe_unused]] const int at = step * 32 + lane * 4;
    const auto mean_0 = gc::load<4>(&mean_in[at]);
    #pragma unroll
    for (int i = 0; i < 4; ++i) {
      sum0 = gc::add(sum0, mean_0[i]);
    }
  }
  static_assert(group.shared_bytes<256, decltype(sum0)> <= 0);
  group.all_reduce(sum0, [](auto a, auto b) { return gc::add(a, b); });

  if (lane == 0 && is_live) {
    const float divide_1 = sum0 / 262144.0f;
    mean_out[0] = divide_1;
  }
}

// Sort of 65536 keys, from runs of 8192 to runs of 65536.
__device__ __forceinline__ void table_weight_update_k2_fusion1(
    const int tile,
    const int64_t* __restrict__ table_weight_update_in,
    int64_t* __restrict__ table_weight_update_out) {
  const auto key = [&](const int at) {
    gc::Vector<int64_t, 1> values;
    const int64_t table_weight_update_0 = table_weight_update_in[at];
    values[0] = table_weight_update_0;
  return values;
  };
  gc::merge_runs</*Run=*/8192, /*Ways=*/8, 65536>(table_weight_update_out, key, int(tile * 256 + threadIdx.x));
}

extern "C" __global__ void __launch_bounds__(256) mean_table_weight_update_k2(
    const float* __restrict__ mean_in,
    float* __restrict__ mean_out,
    const int64_t* __restrict__ table_weight_update_in,
    int64_t* __restrict__ table_weight_update_out) {
  if (!gc::wait_for_previous_kernel()) return;
  if (blockIdx.x < 1) {
    mean_k2_fusion0(blockIdx.x, mean_in, mean_out);
  } else {
    table_weight_update_k2_fusion1(blockIdx.x - 1, table_weight_update_in,
        table_weight_update_out);
  }
}

// table_weight_update_k3: 192 blocks of 256 threads, with 0 bytes of shared memory.
//   table_weight_update_in    int64[65536]
//   table_weight_update_out   int32[65536]
//   table_in                  float32[4096, 1, 64]
//   table_weight_update2_out  float32[512, 64]

#include "graphc.cuh"
#include "scatter/segment_sum.cuh"

// Map of 65536, 2 to a thread.
__device__ __forceinline__ void table_weight_update_k3_fusion0(
    const int tile,
    const int64_t* __restrict__ table_weight_update_in,
    int* __restrict__ table_weight_update_out) {
  const int at = (tile * 256 + threadIdx.x) * 2;
  const auto table_weight_update_0 = gc::load<2>(&table_weight_update_in[at]);
  gc::Vector<int, 2> astype_2;
  #pragma unroll
  for (int i = 0; i < 2; ++i) {
    const int64_t bitwise_right_shift_1 = gc::bitwise_right_shift(table_weight_update_0[i], int64_t(39));
    astype_2[i] = gc::cast<int>(bitwise_right_shift_1);
  }
  gc::store(&table_weight_update_out[at], astype_2);
}

// 512 chunk sums of 64, 2 to a thread.
__device__ __forceinline__ void table_weight_update_k3_fusion1(
    const int tile,
    const float* __restrict__ table_in,
    const int64_t* __restrict__ table_weight_update_in,
    float* __restrict__ table_weight_update2_out) {
  const int element = (tile * 256 + threadIdx.x) * 2;
  [[maybe_unused]] const int entry = element / 64;
  [[maybe_unused]] const int column = element % 64;
  gc::Vector<float, 2> chunk_sum_0;
  const auto row = [&](const int at) {
    gc::Vector<float, 2> values;
    const auto table_0 = gc::load<2>(&table_in[at / 16 * 64 + column]);
    #pragma unroll
    for (int i = 0; i < 2; ++i) {
      values[i] = 7.6293945e-06f * table_0[i];
    }
  return values;
  };
  const auto combine = [](auto a, auto b) { return gc::add(a, b); };
  const gc::SegmentSum<65536, 39, 128, decltype(combine)> segments{table_weight_update_in, combine};
  const auto sums = segments.chunk_sum(entry, row);
  #pragma unroll
  for (int i = 0; i < 2; ++i) {
    chunk_sum_0[i] = sums[i];
  }
  gc::store(&table_weight_update2_out[entry * 64 + column], chunk_sum_0);
}

extern "C" __global__ void __launch_bounds__(256) table_weight_update_k3(
    const int64_t* __restrict__ table_weight_update_in,
    int* __restrict__ table_weight_update_out,
    const float* __restrict__ table_in,
    float* __restrict__ table_weight_update2_out) {
  if (!gc::wait_for_previous_kernel()) return;
  if (blockIdx.x < 128) {
    table_weight_update_k3_fusion0(blockIdx.x, table_weight_update_in,
        table_weight_update_out);
  } else {
    table_weight_update_k3_fusion1(blockIdx.x - 128, table_in, table_weight_update_in,
        table_weight_update2_out);
  }
}

// table_weight_update_k4: 4096 blocks of 256 threads, with 0 bytes of shared memory.
//   fault_flag_in            int32[]
//   table_weight_io          float32[10000000, 64]
//   table_in                 float32[4096, 1, 64]
//   table_weight_update_in   int64[65536]
//   table_weight_update2_in  int32[65536]
//   table_weight_update3_in  float32[512, 64]

#include "graphc.cuh"
#include "scatter/segment_sum.cuh"

// 65536 segment sums of 64, 4 to a thread.
__device__ __forceinline__ void table_weight_update_k4_fusion0(
    const int tile,
    const int* __restrict__ fault_flag_in,
    float* __restrict__ table_weight_io,
    const float* __restrict__ table_in,
    const int64_t* __restrict__ table_weight_update_in,
    const int* __restrict__ table_weight_update2_in,
    const float* __restrict__ table_weight_update3_in) {
  const int element = (tile * 256 + threadIdx.x) * 4;
  [[maybe_unused]] const int entry = element / 64;
  [[maybe_unused]] const int column = element % 64;
  const int fault_flag_4 = fault_flag_in[0];
  const bool equal_5 = fault_flag_4 == 0;
  const int64_t table_weight_update_0 = gc::within(entry - 1, 65536) ? table_weight_update_in[entry - 1] : int64_t(0);
  const int64_t overlay_1 = gc::within(entry - 1, 65536) ? table_weight_update_0 : int64_t(-1);
  const int64_t table_weight_update_2 = table_weight_update_in[entry];
  const int64_t bitwise_right_shift_3 = gc::bitwise_right_shift(gc::bitwise_xor(overlay_1, table_weight_update_2), int64_t(39));
  const bool bitwise_and_6 = gc::bitwise_and(bitwise_right_shift_3 != int64_t(0), equal_5);
  const int table_weight_update_7 = table_weight_update2_in[entry];
  const bool value_8 = bitwise_and_6 && gc::within(table_weight_update_7, 10000000);
  const int value_9 = gc::checked_index<int>(table_weight_update_7, int64_t(0), int64_t(10000000));
  const auto table_weight_10 = gc::load<4>(&table_weight_io[value_9 * 64 + column]);
  gc::Vector<float, 4> scatter_rows_11;
  const auto row = [&](const int at) {
    gc::Vector<float, 4> values;
    const auto table_0 = gc::load<4>(&table_in[at / 16 * 64 + column]);
    #pragma unroll
    for (int i = 0; i < 4; ++i) {
      values[i] = 7.6293945e-06f * table_0[i];
    }
  return values;
  };
  const auto chunk = [&](const int at) {
    gc::Vector<float, 4> values;
    const auto table_weight_update_0 = gc::load<4>(&table_weight_update3_in[at * 64 + column]);
    #pragma unroll
    for (int i = 0; i < 4; ++i) {
      values[i] = table_weight_update_0[i];
    }
  return values;
  };
  const auto combine = [](auto a, auto b) { return gc::add(a, b); };
  const gc::SegmentSum<65536, 39, 128, decltype(combine)> segments{table_weight_update_in, combine};
  const auto sums = segments.sum(entry, row, chunk);
  #pragma unroll
  for (int i = 0; i < 4; ++i) {
    scatter_rows_11[i] = table_weight_10[i] - 0.01f * sums[i];
  }
  if (value_8) {
    gc::store(&table_weight_io[table_weight_update_7 * 64 + column], scatter_rows_11);
  }
}

extern "C" __global__ void __launch_bounds__(256) table_weight_update_k4(
    const int* __restrict__ fault_flag_in,
    float* __restrict__ table_weight_io,
    const float* __restrict__ table_in,
    const int64_t* __restrict__ table_weight_update_in,
    const int* __restrict__ table_weight_update2_in,
    const float* __restrict__ table_weight_update3_in) {
  if (!gc::wait_for_previous_kernel()) return;
  table_weight_update_k4_fusion0(blockIdx.x, fault_flag_in, table_weight_io, table_in,
      table_weight_update_in, table_weight_update2_in, table_weight_update3_in);
}
