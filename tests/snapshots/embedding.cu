// fault_flag_table_update_dropout_k0: 2 blocks of 256 threads, with 64 bytes of shared memory.
//   ids_in              int32[128]
//   table_step_io       int64[]
//   fault_flag_io       int32[]
//   table_update_out    float32[]
//   table_update2_out   float32[]
//   fault_flag_out      int32[]
//   fault_flag2_out     int32[]
//   table_in            float32[1000, 64]
//   random_random_0_in  int64[2]
//   dropout_out         bool[128, 64]
//   dropout2_out        float32[128, 64]
//   mean_out            float32[]

#include "graphc.cuh"

// 1 rows of 128, 32 threads to each.
__device__ __forceinline__ void fault_flag_k0_part0(
    const int tile,
    const int* __restrict__ ids_in,
    int64_t* __restrict__ table_step_io,
    int* __restrict__ fault_flag_io,
    float* __restrict__ table_update_out,
    float* __restrict__ table_update2_out,
    int* __restrict__ fault_flag_out,
    int* __restrict__ fault_flag2_out) {
  using Team = gc::Team<32, 1>;
  const int lane = Team::lane();
  // Threads past the end repeat the last line, since all must reach the barriers, and store nothing.
  const int wanted = tile * 8 + Team::number();
  const bool is_live = wanted < 1;
  [[maybe_unused]] const int line = is_live ? wanted : 0;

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
  Team::combine(any0, [](auto a, auto b) { return gc::logical_or(a, b); });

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
__device__ __forceinline__ void dropout_k0_part1(
    const int tile,
    const float* __restrict__ table_in,
    const int* __restrict__ ids_in,
    const int64_t* __restrict__ random_random_0_in,
    bool* __restrict__ dropout_out,
    float* __restrict__ dropout2_out,
    float* __restrict__ mean_out) {
  using Team = gc::Team<256, 1>;
  const int lane = Team::lane();
  [[maybe_unused]] const int line = tile * 1 + Team::number();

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
      const float uniform_3 = gc::uniform<float>(random_random_0_0, random_random_0_1, value_2, int(i));
      const bool greater_equal_4 = uniform_3 >= 0.1f;
      const float where_8 = greater_equal_4 ? table_7[i] * 1.1111112f : 0.0f;
      sum0 = gc::add(sum0, gc::square(where_8));
      greater_equal_9[i] = greater_equal_4;
      where_10[i] = where_8;
    }
    gc::store(&dropout_out[at], greater_equal_9);
    gc::store(&dropout2_out[at], where_10);
  }
  Team::combine(sum0, [](auto a, auto b) { return gc::add(a, b); });

  if (lane == 0) {
    const float multiply_11 = sum0 * 0.00012207031f;
    mean_out[0] = multiply_11;
  }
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
    float* __restrict__ mean_out) {
  if (blockIdx.x < 1) {
    fault_flag_k0_part0(blockIdx.x, ids_in, table_step_io, fault_flag_io, table_update_out,
        table_update2_out, fault_flag_out, fault_flag2_out);
  } else {
    dropout_k0_part1(blockIdx.x - 1, table_in, ids_in, random_random_0_in, dropout_out,
        dropout2_out, mean_out);
  }
}

// getitem_gradient_dropout_k1: 251 blocks of 256 threads, with 0 bytes of shared memory.
//   ids_in                int32[128]
//   dropout_in            bool[128, 64]
//   dropout2_in           float32[128, 64]
//   getitem_gradient_out  float32[1000, 64]
//   random_random_0_io    int64[2]
//   fault_flag_in         int32[]

#include "graphc.cuh"

// Scatter of 128 rows into 1000 x 64.
__device__ __forceinline__ void getitem_gradient_k1_part0(
    const int tile,
    const int* __restrict__ ids_in,
    const bool* __restrict__ dropout_in,
    const float* __restrict__ dropout2_in,
    float* __restrict__ getitem_gradient_out) {
  // Each warp owns a patch of the result, so no two ever write the same element.
  const int lane = threadIdx.x % 32;
  const int patch = tile * 8 + threadIdx.x / 32;
  const int first_row = patch / 2 * 1;
  const int first_column = patch % 2 * 32;
  if (first_row >= 1000) return;

  #pragma unroll 4
  for (int n = lane; n < 32; n += 32) {
    const int row = first_row + n / 32, column = first_column + n % 32;
    if (row < 1000 && column < 64) {
      getitem_gradient_out[row * 64 + column] = 0.0f;
  }
  }
  __syncwarp();

  // The warp reads 32 indices at a time, and applies those in its patch in their order.
  const int column = first_column + lane;
  for (int first = 0; first < 128; first += 32) {
    int target = -1;
    if (const int update = first + lane; update < 128) {
      const int ids_0 = ids_in[update];
      const int checked_index_1 = gc::checked_index<int>(ids_0, int64_t(-1000), int64_t(1000));
      target = checked_index_1;
  }
    unsigned ours = __ballot_sync(gc::all_lanes, gc::within(target - first_row, 1));
    for (; ours != 0; ours &= ours - 1) {
      const int holder = __ffs(ours) - 1;
      [[maybe_unused]] const int update = first + holder, row = gc::shuffle(target, holder);
      if (column < 64) {
        const bool dropout_0 = dropout_in[update * 64 + column];
        const float dropout_1 = dropout2_in[update * 64 + column];
        const float multiply_2 = (dropout_0 ? 0.00024414062f * dropout_1 : 0.0f) * 1.1111112f;
        getitem_gradient_out[row * 64 + column] = gc::add(getitem_gradient_out[row * 64 + column], 0.0f + multiply_2);
  }
    }
  }
}

// Map of 2, 1 to a thread.
__device__ __forceinline__ void dropout_k1_part1(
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
    const int* __restrict__ ids_in,
    const bool* __restrict__ dropout_in,
    const float* __restrict__ dropout2_in,
    float* __restrict__ getitem_gradient_out,
    int64_t* __restrict__ random_random_0_io,
    const int* __restrict__ fault_flag_in) {
  if (blockIdx.x < 250) {
    getitem_gradient_k1_part0(blockIdx.x, ids_in, dropout_in, dropout2_in,
        getitem_gradient_out);
  } else {
    dropout_k1_part1(blockIdx.x - 250, random_random_0_io, fault_flag_in);
  }
}

// table_update_k2: 63 blocks of 256 threads, with 0 bytes of shared memory.
//   table_io             float32[1000, 64]
//   getitem_gradient_in  float32[1000, 64]
//   table_mean_io        float32[1000, 64]
//   table_power_io       float32[1000, 64]
//   table_update_in      float32[]
//   table_update2_in     float32[]
//   fault_flag_in        int32[]

#include "graphc.cuh"

// Map of 64000, 4 to a thread.
__device__ __forceinline__ void table_update_k2_part0(
    const int tile,
    float* __restrict__ table_io,
    const float* __restrict__ getitem_gradient_in,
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
    const float table_update_9 = table_update2_in[0];
    const auto table_2 = gc::load<4>(&table_io[at]);
    const auto table_mean_4 = gc::load<4>(&table_mean_io[at]);
    const auto getitem_gradient_5 = gc::load<4>(&getitem_gradient_in[at]);
    const auto table_power_7 = gc::load<4>(&table_power_io[at]);
    gc::Vector<float, 4> where_11;
    gc::Vector<float, 4> where_12;
    gc::Vector<float, 4> where_13;
    #pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float add_6 = 0.9f * table_mean_4[i] + 0.1f * getitem_gradient_5[i];
      const float add_8 = 0.999f * table_power_7[i] + 0.001f * gc::square(getitem_gradient_5[i]);
      const float divide_10 = table_update_3 * add_6 / (gc::sqrt(add_8) * table_update_9 + 1e-08f);
      where_11[i] = equal_1 ? table_2[i] - divide_10 : table_2[i];
      where_12[i] = equal_1 ? add_6 : table_mean_4[i];
      where_13[i] = equal_1 ? add_8 : table_power_7[i];
    }
    gc::store(&table_io[at], where_11);
    gc::store(&table_mean_io[at], where_12);
    gc::store(&table_power_io[at], where_13);
  }
}

extern "C" __global__ void __launch_bounds__(256) table_update_k2(
    float* __restrict__ table_io,
    const float* __restrict__ getitem_gradient_in,
    float* __restrict__ table_mean_io,
    float* __restrict__ table_power_io,
    const float* __restrict__ table_update_in,
    const float* __restrict__ table_update2_in,
    const int* __restrict__ fault_flag_in) {
  table_update_k2_part0(blockIdx.x, table_io, getitem_gradient_in, table_mean_io,
      table_power_io, table_update_in, table_update2_in, fault_flag_in);
}
