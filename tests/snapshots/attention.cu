// attention_attention_gradient_k0: 132 blocks of 384 threads, with 229632 bytes of shared memory.
//   q_in                     bfloat16[4, 16, 4096, 128]
//   k_in                     bfloat16[4, 16, 4096, 128]
//   v_in                     bfloat16[4, 16, 4096, 128]
//   attention_out            bfloat16[4, 16, 4096, 128]
//   attention_gradient_out   float32[4, 16, 4096]
//   attention_gradient2_out  float32[4, 16, 4096]

#include "graphc.cuh"
#include "attention/attention.cuh"
#include "attention/wgmma.cuh"

// Causal attention, 4 x 16 heads of 128, 4096 queries and 4096 keys, by wgmma in tiles of 128 queries.
__device__ __forceinline__ void attention_k0_fusion0(
    const int64_t tile,
    const gc::bfloat16* __restrict__ q_in,
    const gc::bfloat16* __restrict__ k_in,
    const gc::bfloat16* __restrict__ v_in,
    gc::bfloat16* __restrict__ attention_out,
    float* __restrict__ attention_gradient_out,
    float* __restrict__ attention_gradient2_out,
    const gc::TensorMap& query_map,
    const gc::TensorMap& key_map,
    const gc::TensorMap& value_map) {
  using Share = gc::Share<4, 16, 16, 4096, 4096, true, gc::of_queries, 128, 128>;
  const auto length = [&](const int64_t batch) {
    gc::Vector<int, 1> values;
    values[0] = 4096;
  return values;
  };
  const auto bias = [&](const int64_t batch, const int64_t head, const int64_t query, const int64_t key) {
    gc::Vector<float, 1> values;
    values[0] = 0.0f;
  return values;
  };
  const gc::Result<gc::bfloat16, 8, 4096, 128, 8388608, 524288, 128> output_result{attention_out};
  const gc::Result<float, 1, 4096, 1, 65536, 4096, 1> lse_result{attention_gradient_out};
  const gc::Result<float, 1, 4096, 1, 65536, 4096, 1> residual_result{attention_gradient2_out};
  const gc::Scores<gc::bfloat16, true, decltype(bias)> scores{0.088388346f, bias};

  const auto shares = [&](auto visit) { Share::for_each<132, true>(tile, length, visit); };
  const auto work = [&](auto& engine, const Share& share) {
    gc::attend(engine, share, scores, output_result, lse_result, residual_result);
  };
  using Engine = gc::WarpgroupAttention<gc::bfloat16, 128, 128, 128, 128, 1, 2, 4>;
  Engine::run(shares, query_map, query_map, key_map, value_map, work);
}

extern "C" __global__ void __launch_bounds__(384, 1) attention_attention_gradient_k0(
    const gc::bfloat16* __restrict__ q_in,
    const gc::bfloat16* __restrict__ k_in,
    const gc::bfloat16* __restrict__ v_in,
    gc::bfloat16* __restrict__ attention_out,
    float* __restrict__ attention_gradient_out,
    float* __restrict__ attention_gradient2_out,
    const __grid_constant__ gc::TensorMap query_map,
    const __grid_constant__ gc::TensorMap key_map,
    const __grid_constant__ gc::TensorMap value_map) {
  attention_k0_fusion0(blockIdx.x, q_in, k_in, v_in, attention_out, attention_gradient_out,
      attention_gradient2_out, query_map, key_map, value_map);
}

// attention_gradient_k1: 8192 blocks of 256 threads, with 0 bytes of shared memory.
//   q_in                    bfloat16[4, 16, 4096, 128]
//   attention_in            bfloat16[4, 16, 4096, 128]
//   attention_gradient_out  float32[4, 16, 4096, 1]

#include "graphc.cuh"

// 262144 rows of 128, 8 threads to each.
__device__ __forceinline__ void attention_gradient_k1_fusion0(
    const int tile,
    const gc::bfloat16* __restrict__ q_in,
    const gc::bfloat16* __restrict__ attention_in,
    float* __restrict__ attention_gradient_out) {
  const gc::Team<8, 1> team = {};
  const int lane = team.lane();
  [[maybe_unused]] const int line = tile * 32 + team.number();

  float sum0 = 0.0f;
  #pragma unroll
  for (int step = 0; step < 2; ++step) {
    [[maybe_unused]] const int at = step * 64 + lane * 8;
    const auto q_0 = gc::load<8>(&q_in[line * 128 + at]);
    const auto attention_1 = gc::load<8>(&attention_in[line * 128 + at]);
    #pragma unroll
    for (int i = 0; i < 8; ++i) {
      sum0 = gc::add(sum0, q_0[i] * attention_1[i]);
    }
  }
  team.combine(sum0, [](auto a, auto b) { return gc::add(a, b); });

  if (lane == 0) {
    attention_gradient_out[line] = sum0;
  }
}

extern "C" __global__ void __launch_bounds__(256) attention_gradient_k1(
    const gc::bfloat16* __restrict__ q_in,
    const gc::bfloat16* __restrict__ attention_in,
    float* __restrict__ attention_gradient_out) {
  attention_gradient_k1_fusion0(blockIdx.x, q_in, attention_in, attention_gradient_out);
}

// attention_gradient_k2: 132 blocks of 384 threads, with 229632 bytes of shared memory.
//   q_in                    bfloat16[4, 16, 4096, 128]
//   k_in                    bfloat16[4, 16, 4096, 128]
//   v_in                    bfloat16[4, 16, 4096, 128]
//   attention_gradient_in   float32[4, 16, 4096]
//   attention_gradient2_in  float32[4, 16, 4096]
//   attention_gradient3_in  float32[4, 16, 4096, 1]
//   attention_gradient_out  bfloat16[4, 16, 4096, 128]

#include "graphc.cuh"
#include "attention/attention.cuh"
#include "attention/wgmma.cuh"

// Causal attention's gradient, 4 x 16 heads of 128, 4096 queries and 4096 keys, by wgmma in tiles of 128 queries.
__device__ __forceinline__ void attention_gradient_k2_fusion0(
    const int64_t tile,
    const gc::bfloat16* __restrict__ q_in,
    const gc::bfloat16* __restrict__ k_in,
    const gc::bfloat16* __restrict__ v_in,
    const float* __restrict__ attention_gradient_in,
    const float* __restrict__ attention_gradient2_in,
    const float* __restrict__ attention_gradient3_in,
    gc::bfloat16* __restrict__ attention_gradient_out,
    const gc::TensorMap& query_map,
    const gc::TensorMap& grad_map,
    const gc::TensorMap& key_map,
    const gc::TensorMap& value_map) {
  using Share = gc::Share<4, 16, 16, 4096, 4096, true, gc::of_queries, 128, 128>;
  const auto length = [&](const int64_t batch) {
    gc::Vector<int, 1> values;
    values[0] = 4096;
  return values;
  };
  const auto bias = [&](const int64_t batch, const int64_t head, const int64_t query, const int64_t key) {
    gc::Vector<float, 1> values;
    values[0] = 0.0f;
  return values;
  };
  const auto lse = [&](const int64_t batch, const int64_t head, const int64_t time) {
    gc::Vector<float, 1> values;
    const float attention_gradient_0 = attention_gradient_in[batch * 65536 + head * 4096 + time];
    values[0] = attention_gradient_0;
  return values;
  };
  const auto residual = [&](const int64_t batch, const int64_t head, const int64_t time) {
    gc::Vector<float, 1> values;
    const float attention_gradient_0 = attention_gradient2_in[batch * 65536 + head * 4096 + time];
    values[0] = attention_gradient_0;
  return values;
  };
  const auto delta = [&](const int64_t batch, const int64_t head, const int64_t time) {
    gc::Vector<float, 1> values;
    const float attention_gradient_0 = attention_gradient3_in[batch * 65536 + head * 4096 + time];
    values[0] = attention_gradient_0;
  return values;
  };
  const gc::Result<gc::bfloat16, 8, 4096, 128, 8388608, 524288, 128> query_result{attention_gradient_out};
  const gc::Scores<gc::bfloat16, true, decltype(bias)> scores{0.088388346f, bias};

  const auto shares = [&](auto visit) { Share::for_each<132, true>(tile, length, visit); };
  const auto work = [&](auto& engine, const Share& share) {
    gc::pull_back_to_queries(engine, share, scores, lse, residual, delta, query_result);
  };
  using Engine = gc::WarpgroupAttention<gc::bfloat16, 128, 128, 128, 128, 2, 1, 4>;
  Engine::run(shares, query_map, grad_map, key_map, value_map, work);
}

extern "C" __global__ void __launch_bounds__(384, 1) attention_gradient_k2(
    const gc::bfloat16* __restrict__ q_in,
    const gc::bfloat16* __restrict__ k_in,
    const gc::bfloat16* __restrict__ v_in,
    const float* __restrict__ attention_gradient_in,
    const float* __restrict__ attention_gradient2_in,
    const float* __restrict__ attention_gradient3_in,
    gc::bfloat16* __restrict__ attention_gradient_out,
    const __grid_constant__ gc::TensorMap query_map,
    const __grid_constant__ gc::TensorMap grad_map,
    const __grid_constant__ gc::TensorMap key_map,
    const __grid_constant__ gc::TensorMap value_map) {
  attention_gradient_k2_fusion0(blockIdx.x, q_in, k_in, v_in, attention_gradient_in,
      attention_gradient2_in, attention_gradient3_in, attention_gradient_out, query_map,
      grad_map, key_map, value_map);
}

// attention_gradient_k3: 132 blocks of 384 threads, with 229632 bytes of shared memory.
//   q_in                     bfloat16[4, 16, 4096, 128]
//   k_in                     bfloat16[4, 16, 4096, 128]
//   v_in                     bfloat16[4, 16, 4096, 128]
//   attention_gradient_in    float32[4, 16, 4096]
//   attention_gradient2_in   float32[4, 16, 4096]
//   attention_gradient3_in   float32[4, 16, 4096, 1]
//   attention_gradient_out   bfloat16[4, 16, 4096, 128]
//   attention_gradient2_out  bfloat16[4, 16, 4096, 128]

#include "graphc.cuh"
#include "attention/attention.cuh"
#include "attention/wgmma.cuh"

// Causal attention's gradient, 4 x 16 heads of 128, 4096 queries and 4096 keys, by wgmma in tiles of 128 keys.
__device__ __forceinline__ void attention_gradient_k3_fusion0(
    const int64_t tile,
    const gc::bfloat16* __restrict__ q_in,
    const gc::bfloat16* __restrict__ k_in,
    const gc::bfloat16* __restrict__ v_in,
    const float* __restrict__ attention_gradient_in,
    const float* __restrict__ attention_gradient2_in,
    const float* __restrict__ attention_gradient3_in,
    gc::bfloat16* __restrict__ attention_gradient_out,
    gc::bfloat16* __restrict__ attention_gradient2_out,
    const gc::TensorMap& query_map,
    const gc::TensorMap& grad_map,
    const gc::TensorMap& key_map,
    const gc::TensorMap& value_map) {
  using Share = gc::Share<4, 16, 16, 4096, 4096, true, gc::of_keys, 128, 64>;
  const auto length = [&](const int64_t batch) {
    gc::Vector<int, 1> values;
    values[0] = 4096;
  return values;
  };
  const auto bias = [&](const int64_t batch, const int64_t head, const int64_t query, const int64_t key) {
    gc::Vector<float, 1> values;
    values[0] = 0.0f;
  return values;
  };
  const auto lse = [&](const int64_t batch, const int64_t head, const int64_t time) {
    gc::Vector<float, 2> values;
    const auto attention_gradient_0 = gc::load<2>(&attention_gradient_in[batch * 65536 + head * 4096 + time]);
    #pragma unroll
    for (int64_t i = 0; i < 2; ++i) {
      values[i] = attention_gradient_0[i];
    }
  return values;
  };
  const auto residual = [&](const int64_t batch, const int64_t head, const int64_t time) {
    gc::Vector<float, 2> values;
    const auto attention_gradient_0 = gc::load<2>(&attention_gradient2_in[batch * 65536 + head * 4096 + time]);
    #pragma unroll
    for (int64_t i = 0; i < 2; ++i) {
      values[i] = attention_gradient_0[i];
    }
  return values;
  };
  const auto delta = [&](const int64_t batch, const int64_t head, const int64_t time) {
    gc::Vector<float, 2> values;
    const auto attention_gradient_0 = gc::load<2>(&attention_gradient3_in[batch * 65536 + head * 4096 + time]);
    #pragma unroll
    for (int64_t i = 0; i < 2; ++i) {
      values[i] = attention_gradient_0[i];
    }
  return values;
  };
  const gc::Result<gc::bfloat16, 8, 4096, 128, 8388608, 524288, 128> key_result{attention_gradient_out};
  const gc::Result<gc::bfloat16, 8, 4096, 128, 8388608, 524288, 128> value_result{attention_gradient2_out};
  const gc::Scores<gc::bfloat16, true, decltype(bias)> scores{0.088388346f, bias};

  const auto shares = [&](auto visit) { Share::for_each<132, true>(tile, length, visit); };
  const auto work = [&](auto& engine, const Share& share) {
    gc::pull_back_to_keys(engine, share, scores, lse, residual, delta, key_result, value_result);
  };
  using Engine = gc::WarpgroupAttention<gc::bfloat16, 128, 64, 128, 128, 2, 2, 4>;
  Engine::run(shares, key_map, value_map, query_map, grad_map, work);
}

extern "C" __global__ void __launch_bounds__(384, 1) attention_gradient_k3(
    const gc::bfloat16* __restrict__ q_in,
    const gc::bfloat16* __restrict__ k_in,
    const gc::bfloat16* __restrict__ v_in,
    const float* __restrict__ attention_gradient_in,
    const float* __restrict__ attention_gradient2_in,
    const float* __restrict__ attention_gradient3_in,
    gc::bfloat16* __restrict__ attention_gradient_out,
    gc::bfloat16* __restrict__ attention_gradient2_out,
    const __grid_constant__ gc::TensorMap query_map,
    const __grid_constant__ gc::TensorMap grad_map,
    const __grid_constant__ gc::TensorMap key_map,
    const __grid_constant__ gc::TensorMap value_map) {
  attention_gradient_k3_fusion0(blockIdx.x, q_in, k_in, v_in, attention_gradient_in,
      attention_gradient2_in, attention_gradient3_in, attention_gradient_out,
      attention_gradient2_out, query_map, grad_map, key_map, value_map);
}
