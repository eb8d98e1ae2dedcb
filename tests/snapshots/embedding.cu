// fault_flag_table_update_dropout_k0: 3 blocks of 256 threads, with 2048 bytes of shared memory.
//   ids_in                int32[128]
//   table_step_io         int64[]
//   fault_flag_io         int32[]
//   table_update_out      float32[]
//   table_update2_out     float32[]
//   fault_flag_out        int32[]
//   fault_flag2_out       int32[]
//   table_in              float32[1000, 64]
//   random_random_0_in    int64[2]
//   dropout_out           bool[128, 64]
//   dropout2_out          float32[128, 64]
//   mean_out              float32[]
//   getitem_gradient_out  int64[128]

#include "graphc.cuh"
#include "sort/merge_sort.cuh"

// 1 rows of 128, 32 threads to each.
__device__ __forceinline__ void fault_flag_k0_fusion0(
    const int tile,
    const int* __restrict__ ids_in,
    int64_t* __restrict__ table_step_io,
    int* __restrict__ fault_flag_io,
    float* __restrict__ table_update_out,
    float* __restrict__ table_update2_out,
    int* __restrict__ fault_flag_out,
    int* __restrict__ fault_flag2_out) {
  const gc::ThreadGroup</*Lanes=*/32, /*Stride=*/1> group = {};
  const int lane = group.lane();
  // Threads past the end repeat the last row or column, since all must reach the barriers, and store nothing.
  const int wanted = tile * 8 + group.index();
  const bool is_live = wanted < 1;
  [[maybe_unused]] const int row = is_live ? wanted : 0;

  bool any0 = false;
  #pragma unroll
  for (int step = 0; step < 1; ++step) {
    [[maybe_unused]] const int at = step * 128 + lane * 4;
    const auto ids_0 = gc::load<4>(&ids_in[at]);
    #pragma unroll
    for (int i = 0; i < 4; ++i) {
      any0 = gc::logical_or(any0, gc::bitwise_or(ids_0[i] < -1000, ids_0[i] >= 1000));
    }
  }
  static_assert(group.shared_bytes<256, decltype(any0)> <= 0);
  group.all_reduce(any0, [](auto a, auto b) { return gc::logical_or(a, b); });

  if (lane == 0 && is_live) {
    const int64_t table_step_1 = table_step_io[0];
    const int64_t add_2 = gc::add(table_step_1, int64_t(1));
    const float astype_3 = gc::cast<float>(add_2);
    const float divide_4 = 0.001f / -gc::expm1(astype_3 * -0.105360515f);
    const float rsqrt_5 = gc::rsqrt(-gc::expm1(astype_3 * -0.0010005003f));
    const int fault_flag_6 = fault_flag_io[0];
    const int where_7 = gc::bitwise_and(fault_flag_6 == 0, any0) ? 1003394796 : fault_flag_6;
    const int64_t where_8 = where_7 == 0 ? add_2 : table_step_1;
    table_update_out[0] = divide_4;
    table_update2_out[0] = rsqrt_5;
    fault_flag_io[0] = where_7;
    table_step_io[0] = where_8;
    fault_flag_out[0] = where_7;
    fault_flag2_out[0] = where_7;
  }
}

// 1 rows of 8192, 256 threads to each.
__device__ __forceinline__ void dropout_k0_fusion1(
    const int tile,
    const float* __restrict__ table_in,
    const int* __restrict__ ids_in,
    const int64_t* __restrict__ random_random_0_in,
    bool* __restrict__ dropout_out,
    float* __restrict__ dropout2_out,
    float* __restrict__ mean_out) {
  const gc::ThreadGroup</*Lanes=*/256, /*Stride=*/1> group = {};
  const int lane = group.lane();
  [[maybe_unused]] const int row = tile * 1 + group.index();

  const int64_t random_random_0_0 = random_random_0_in[0];
  const int64_t random_random_0_1 = random_random_0_in[1];
  float sum0 = 0.0f;
  #pragma unroll
  for (int step = 0; step < 8; ++step) {
    [[maybe_unused]] const int at = step * 1024 + lane * 4;
    const int64_t value_2 = int64_t(at / 4);
    const int ids_5 = ids_in[at / 4 / 16];
    const int checked_index_6 = gc::checked_index<int>(ids_5, int64_t(-1000), int64_t(1000));
    const auto table_7 = gc::load<4>(&table_in[checked_index_6 * 64 + at / 4 % 16 * 4]);
    gc::Vector<bool, 4> greater_equal_9;
    gc::Vector<float, 4> where_10;
    #pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int uniform_digits_3 = gc::uniform<int>(random_random_0_0, random_random_0_1, value_2, int(i));
      const bool greater_equal_4 = uniform_digits_3 >= 1677722;
      const float where_8 = greater_equal_4 ? table_7[i] * 1.1111112f : 0.0f;
      sum0 = gc::add(sum0, gc::square(where_8));
      greater_equal_9[i] = greater_equal_4;
      where_10[i] = where_8;
    }
    gc::store(&dropout_out[at], greater_equal_9);
    gc::store(&dropout2_out[at], where_10);
  }
  static_assert(group.shared_bytes<256, decltype(sum0)> <= 64);
  group.all_reduce(sum0, [](auto a, auto b) { return gc::add(a, b); });

  if (lane == 0) {
    const float multiply_11 = sum0 * 0.00012207031f;
    mean_out[0] = multiply_11;
  }
}

// Sort of 128 keys, from runs of 1 to runs of 128.
__device__ __forceinline__ void getitem_gradient_k0_fusion2(
    const int tile,
    const int* __restrict__ ids_in,
    int64_t* __restrict__ getitem_gradient_out) {
  const auto key = [&](const int at) {
    gc::Vector<int64_t, 1> values;
    const int ids_0 = ids_in[at];
    const int checked_index_1 = gc::checked_index<int>(ids_0, int64_t(-1000), int64_t(1000));
    const int64_t bitwise_left_shift_2 = gc::bitwise_left_shift(gc::cast<int64_t>(checked_index_1), int64_t(53));
    values[0] = gc::bitwise_or(bitwise_left_shift_2, int64_t(at));
  return values;
  };
  static_assert(gc::block_sort_shared_bytes<128> == 2048);
  gc::block_sort<128, 128>(getitem_gradient_out, key, tile);
}

extern "C" __global__ void __launch_bounds__(256) fault_flag_table_update_dropout_k0(
    const int* __restrict__ ids_in,
    int64_t* __restrict__ table_step_io,
    int* __restrict__ fault_flag_io,
    float* __restrict__ table_update_out,
    float* __restrict__ table_update2_out,
    int* __restrict__ fault_flag_out,
    int* __restrict__ fault_flag2_out,
    const float* __restrict__ table_in,
    const int64_t* __restrict__ random_random_0_in,
    bool* __restrict__ dropout_out,
    float* __restrict__ dropout2_out,
    float* __restrict__ mean_out,
    int64_t* __restrict__ getitem_gradient_out) {
  if (!gc::wait_for_previous_kernel()) return;
  if (blockIdx.x < 1) {
    fault_flag_k0_fusion0(blockIdx.x, ids_in, table_step_io, fault_flag_io, table_update_out,
        table_update2_out, fault_flag_out, fault_flag2_out);
  } else if (blockIdx.x < 2) {
    dropout_k0_fusion1(blockIdx.x - 1, table_in, ids_in, random_random_0_in, dropout_out,
        dropout2_out, mean_out);
  } else {
    getitem_gradient_k0_fusion2(blockIdx.x - 2, ids_in, getitem_gradient_out);
  }
}

// getitem_gradient_dropout_k1: 10 blocks of 256 threads, with 0 bytes of shared memory.
//   getitem_gradient_in    int64[128]
//   getitem_gradient_out   int32[128]
//   getitem_gradient2_out  bool[128]
//   dropout_in             bool[128, 64]
//   dropout2_in            float32[128, 64]
//   getitem_gradient3_out  float32[128, 64]
//   random_random_0_io     int64[2]
//   fault_flag_in          int32[]

#include "graphc.cuh"
#include "scatter/segment_sum.cuh"

// Map of 128, 1 to a thread.
__device__ __forceinline__ void getitem_gradient_k1_fusion0(
    const int tile,
    const int64_t* __restrict__ getitem_gradient_in,
    int* __restrict__ getitem_gradient_out,
    bool* __restrict__ getitem_gradient2_out) {
  const int at = tile * 256 + threadIdx.x;
  if (at < 128) {
    const int64_t getitem_gradient_0 = getitem_gradient_in[at];
    const int astype_1 = gc::cast<int>(gc::bitwise_right_shift(getitem_gradient_0, int64_t(53)));
    const int64_t getitem_gradient_2 = gc::within(at - 1, 128) ? getitem_gradient_in[at - 1] : int64_t(0);
    const int64_t overlay_3 = gc::within(at - 1, 128) ? getitem_gradient_2 : int64_t(-1);
    const int64_t bitwise_right_shift_4 = gc::bitwise_right_shift(gc::bitwise_xor(overlay_3, getitem_gradient_0), int64_t(53));
    getitem_gradient_out[at] = astype_1;
    getitem_gradient2_out[at] = bitwise_right_shift_4 != int64_t(0);
  }
}

// 128 segment sums of 64, 4 to a thread.
__device__ __forceinline__ void getitem_gradient_k1_fusion1(
    const int tile,
    const bool* __restrict__ dropout_in,
    const float* __restrict__ dropout2_in,
    const int64_t* __restrict__ getitem_gradient_in,
    float* __restrict__ getitem_gradient3_out) {
  const int element = (tile * 256 + threadIdx.x) * 4;
  [[maybe_unused]] const int entry = element / 64;
  [[maybe_unused]] const int column = element % 64;
  gc::Vector<float, 4> segment_sum_0;
  const auto row = [&](const int at) {
    gc::Vector<float, 4> values;
    const auto dropout_0 = gc::load<4>(&dropout_in[at * 64 + column]);
    const auto dropout_1 = gc::load<4>(&dropout2_in[at * 64 + column]);
    #pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float multiply_2 = (dropout_0[i] ? 0.00024414062f * dropout_1[i] : 0.0f) * 1.1111112f;
      values[i] = 0.0f + multiply_2;
    }
  return values;
  };
  const auto combine = [](auto a, auto b) { return gc::add(a, b); };
  const gc::SegmentSum<128, 53, 128, decltype(combine)> segments{getitem_gradient_in, combine};
  const auto sums = segments.sum(entry, row, row);
  #pragma unroll
  for (int i = 0; i < 4; ++i) {
    segment_sum_0[i] = sums[i];
  }
  gc::store(&getitem_gradient3_out[entry * 64 + column], segment_sum_0);
}

// Map of 2, 1 to a thread.
__device__ __forceinline__ void dropout_k1_fusion2(
    const int tile,
    int64_t* __restrict__ random_random_0_io,
    const int* __restrict__ fault_flag_in) {
  const int at = tile * 256 + threadIdx.x;
  if (at < 2) {
    const int fault_flag_0 = fault_flag_in[0];
    const bool equal_1 = fault_flag_0 == 0;
    const int64_t random_random_0_2 = random_random_0_io[at];
    const int64_t where_3 = equal_1 ? gc::add(random_random_0_2, int64_t(at)) : random_random_0_2;
    random_random_0_io[at] = where_3;
  }
}

extern "C" __global__ void __launch_bounds__(256) getitem_gradient_dropout_k1(
    const int64_t* __restrict__ getitem_gradient_in,
    int* __restrict__ getitem_gradient_out,
    bool* __restrict__ getitem_gradient2_out,
    const bool* __restrict__ dropout_in,
    const float* __restrict__ dropout2_in,
    float* __restrict__ getitem_gradient3_out,
    int64_t* __restrict__ random_random_0_io,
    const int* __restrict__ fault_flag_in) {
  if (!gc::wait_for_previous_kernel()) return;
  if (blockIdx.x < 1) {
    getitem_gradient_k1_fusion0(blockIdx.x, getitem_gradient_in, getitem_gradient_out,
        getitem_gradient2_out);
  } else if (blockIdx.x < 9) {
    getitem_gradient_k1_fusion1(blockIdx.x - 1, dropout_in, dropout2_in, getitem_gradient_in,
        getitem_gradient3_out);
  } else {
    dropout_k1_fusion2(blockIdx.x - 9, random_random_0_io, fault_flag_in);
  }
}

// getitem_gradient_k2: 1 block of 256 threads, with 0 bytes of shared memory.
//   getitem_gradient_in   int32[128]
//   getitem_gradient2_in  bool[128]
//   getitem_gradient_out  int32[1000]

#include "graphc.cuh"

// Map of 1000, 4 to a thread.
__device__ __forceinline__ void getitem_gradient_k2_fusion0(
    const int tile,
    const int* __restrict__ getitem_gradient_in,
    const bool* __restrict__ getitem_gradient2_in,
    int* __restrict__ getitem_gradient_out) {
  const int at = (tile * 256 + threadIdx.x) * 4;
  if (at < 1000) {
    const int getitem_gradient_0 = getitem_gradient_in[63];
    const int value_2 = 0 + 64;
    gc::Vector<int, 4> where_19;
    #pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int arange_1 = int(at + i);
      const int value_3 = getitem_gradient_0 < arange_1 ? value_2 : 0;
      const int getitem_gradient_4 = getitem_gradient_in[value_3 + 31];
      const int value_5 = getitem_gradient_4 < arange_1 ? value_3 + 32 : value_3;
      const int getitem_gradient_6 = getitem_gradient_in[value_5 + 15];
      const int value_7 = getitem_gradient_6 < arange_1 ? value_5 + 16 : value_5;
      const int getitem_gradient_8 = getitem_gradient_in[value_7 + 7];
      const int value_9 = getitem_gradient_8 < arange_1 ? value_7 + 8 : value_7;
      const int getitem_gradient_10 = getitem_gradient_in[value_9 + 3];
      const int value_11 = getitem_gradient_10 < arange_1 ? value_9 + 4 : value_9;
      const int getitem_gradient_12 = getitem_gradient_in[value_11 + 1];
      const int value_13 = getitem_gradient_12 < arange_1 ? value_11 + 2 : value_11;
      const int getitem_gradient_14 = getitem_gradient_in[value_13];
      const int search_15 = getitem_gradient_14 < arange_1 ? value_13 + 1 : value_13;
      const int getitem_gradient_16 = getitem_gradient_in[search_15];
      const bool getitem_gradient_17 = getitem_gradient2_in[search_15];
      const bool bitwise_and_18 = gc::bitwise_and(getitem_gradient_16 == arange_1, getitem_gradient_17);
      where_19[i] = bitwise_and_18 ? search_15 : -1;
    }
    gc::store(&getitem_gradient_out[at], where_19);
  }
}

extern "C" __global__ void __launch_bounds__(256) getitem_gradient_k2(
    const int* __restrict__ getitem_gradient_in,
    const bool* __restrict__ getitem_gradient2_in,
    int* __restrict__ getitem_gradient_out) {
  if (!gc::wait_for_previous_kernel()) return;
  getitem_gradient_k2_fusion0(blockIdx.x, getitem_gradient_in, getitem_gradient2_in,
      getitem_gradient_out);
}

// getitem_gradient_table_update_k3: 63 blocks of 256 threads, with 0 bytes of shared memory.
//   table_io              float32[1000, 64]
//   getitem_gradient_in   float32[128, 64]
//   getitem_gradient2_in  int32[1000]
//   table_mean_io         float32[1000, 64]
//   table_power_io        float32[1000, 64]
//   table_update_in       float32[]
//   table_update2_in      float32[]
//   fault_flag_in         int32[]

#include "graphc.cuh"

// Map of 64000, 4 to a thread.
__device__ __forceinline__ void getitem_gradient_k3_fusion0(
    const int tile,
    float* __restrict__ table_io,
    const float* __restrict__ getitem_gradient_in,
    const int* __restrict__ getitem_gradient2_in,
    float* __restrict__ table_mean_io,
    float* __restrict__ table_power_io,
    const float* __restrict__ table_update_in,
    const float* __restrict__ table_update2_in,
    const int* __restrict__ fault_flag_in) {
  const int at = (tile * 256 + threadIdx.x) * 4;
  if (at < 64000) {
    const int fault_flag_0 = fault_flag_in[0];
    const bool equal_1 = fault_flag_0 == 0;
    const float table_update_3 = table_update_in[0];
    const float table_update_12 = table_update2_in[0];
    const auto table_2 = gc::load<4>(&table_io[at]);
    const auto table_mean_4 = gc::load<4>(&table_mean_io[at]);
    const int getitem_gradient_5 = getitem_gradient2_in[at / 4 / 16];
    const bool greater_equal_6 = getitem_gradient_5 >= 0;
    const auto getitem_gradient_7 = gc::load<4>(&getitem_gradient_in[gc::maximum(getitem_gradient_5, 0) * 64 + at / 4 % 16 * 4]);
    const auto table_power_10 = gc::load<4>(&table_power_io[at]);
    gc::Vector<float, 4> where_14;
    gc::Vector<float, 4> where_15;
    gc::Vector<float, 4> where_16;
    #pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float where_8 = greater_equal_6 ? 0.0f + getitem_gradient_7[i] : 0.0f;
      const float add_9 = 0.9f * table_mean_4[i] + 0.1f * where_8;
      const float add_11 = 0.999f * table_power_10[i] + 0.001f * gc::square(where_8);
      const float divide_13 = table_update_3 * add_9 / (gc::sqrt(add_11) * table_update_12 + 1e-08f);
      where_14[i] = equal_1 ? table_2[i] - divide_13 : table_2[i];
      where_15[i] = equal_1 ? add_9 : table_mean_4[i];
      where_16[i] = equal_1 ? add_11 : table_power_10[i];
    }
    gc::store(&table_io[at], where_14);
    gc::store(&table_mean_io[at], where_15);
    gc::store(&table_power_io[at], where_16);
  }
}

extern "C" __global__ void __launch_bounds__(256) getitem_gradient_table_update_k3(
    float* __restrict__ table_io,
    const float* __restrict__ getitem_gradient_in,
    const int* __restrict__ getitem_gradient2_in,
    float* __restrict__ table_mean_io,
    float* __restrict__ table_power_io,
    const float* __restrict__ table_update_in,
    const float* __restrict__ table_update2_in,
    const int* __restrict__ fault_flag_in) {
  if (!gc::wait_for_previous_kernel()) return;
  getitem_gradient_k3_fusion0(blockIdx.x, table_io, getitem_gradient_in,
      getitem_gradient2_in, table_mean_io, table_power_io, table_update_in, table_update2_in,
      fault_flag_in);
}
