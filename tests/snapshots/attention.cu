// attention_k0: 132 blocks of 384 threads, with 229632 bytes of shared memory.
//   q_in            bfloat16[4, 16, 4096, 128]
//   k_in            bfloat16[4, 16, 4096, 128]
//   v_in            bfloat16[4, 16, 4096, 128]
//   attention_out   bfloat16[4, 16, 4096, 128]
//   attention2_out  float32[4, 16, 4096]
//   attention3_out  float32[4, 16, 4096]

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
    float* __restrict__ attention2_out,
    float* __restrict__ attention3_out,
    const gc::TensorMap& query_map,
    const gc::TensorMap& key_map,
    const gc::TensorMap& value_map) {
  using WorkTile = gc::WorkTile</*Batch=*/4, /*HeadsQ=*/16, /*HeadsK=*/16, /*SeqlenQ=*/4096, /*SeqlenK=*/4096, /*Causal=*/true,
                                gc::Owns::Queries, /*BlockM=*/128, /*BlockN=*/128>;
  const auto length = [&](const int64_t batch) {
    gc::Vector<int, 1> values;
    values[0] = 4096;
  return values;
  };
  const auto bias = [&](const int64_t batch, const int64_t head, const int64_t query, const int64_t key) {
    gc::Vector<float, 2> values;
    #pragma unroll
    for (int64_t i = 0; i < 2; ++i) {
      values[i] = 0.0f;
    }
  return values;
  };
  const auto select = [&](const int64_t batch, const int64_t head, const int64_t query, const int64_t key) {
    gc::Vector<bool, 2> values;
    #pragma unroll
    for (int64_t i = 0; i < 2; ++i) {
      values[i] = true;
    }
  return values;
  };
  const auto gain = [&](const int64_t batch) {
    gc::Vector<float, 1> values;
    values[0] = 1.0f;
  return values;
  };
  const gc::NoDropout<decltype(gain)> dropout{gain};
  const gc::AttentionOutput<gc::bfloat16, 8, 4096, 128, 8388608, 524288, 128> output_result{attention_out};
  const gc::AttentionOutput<float, 1, 4096, 1, 65536, 4096, 1> lse_result{attention2_out};
  const gc::AttentionOutput<float, 1, 4096, 1, 65536, 4096, 1> residual_result{attention3_out};
  const gc::Softmax<gc::bfloat16, /*FoldsScale=*/true, gc::MaskedRows::Zeros, decltype(bias), decltype(select)> softmax{0.088388346f, bias, select};

  const gc::LiveExtents live{4, 4096, 4096};
  const auto scheduler = [&](auto visit) { WorkTile::for_each</*Blocks=*/132, /*Pairs=*/true>(tile, live, length, visit); };
  const auto compute = [&](auto& engine, const WorkTile& work) {
    gc::attention_forward</*SplitSteps=*/0>(engine, work, softmax, dropout, output_result, lse_result, residual_result);
  };
  using Engine = gc::WgmmaAttention<gc::bfloat16, 128, 128, /*HeadDim=*/128, /*UnpaddedDim=*/128, /*Owned=*/1, /*OwnStages=*/2, /*Stages=*/4>;
  static_assert(Engine::shared_bytes <= 229632);
  Engine::run(scheduler, query_map, query_map, key_map, value_map, compute);
}

extern "C" __global__ void __launch_bounds__(384, 1) attention_k0(
    const gc::bfloat16* __restrict__ q_in,
    const gc::bfloat16* __restrict__ k_in,
    const gc::bfloat16* __restrict__ v_in,
    gc::bfloat16* __restrict__ attention_out,
    float* __restrict__ attention2_out,
    float* __restrict__ attention3_out,
    const __grid_constant__ gc::TensorMap query_map,
    const __grid_constant__ gc::TensorMap key_map,
    const __grid_constant__ gc::TensorMap value_map) {
  if (!gc::wait_for_previous_kernel()) return;
  attention_k0_fusion0(blockIdx.x, q_in, k_in, v_in, attention_out, attention2_out,
      attention3_out, query_map, key_map, value_map);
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
  const gc::ThreadGroup</*Lanes=*/8, /*Stride=*/1> group = {};
  const int lane = group.lane();
  [[maybe_unused]] const int row = tile * 32 + group.index();

  float sum0 = 0.0f;
  #pragma unroll
  for (int step = 0; step < 2; ++step) {
    [[maybe_unused]] const int at = step * 64 + lane * 8;
    const auto q_0 = gc::load<8>(&q_in[row * 128 + at]);
    const auto attention_1 = gc::load<8>(&attention_in[row * 128 + at]);
    #pragma unroll
    for (int i = 0; i < 8; ++i) {
      sum0 = gc::add(sum0, q_0[i] * attention_1[i]);
    }
  }
  static_assert(group.shared_bytes<256, decltype(sum0)> <= 0);
  group.all_reduce(sum0, [](auto a, auto b) { return gc::add(a, b); });

  if (lane == 0) {
    attention_gradient_out[row] = sum0;
  }
}

extern "C" __global__ void __launch_bounds__(256) attention_gradient_k1(
    const gc::bfloat16* __restrict__ q_in,
    const gc::bfloat16* __restrict__ attention_in,
    float* __restrict__ attention_gradient_out) {
  if (!gc::wait_for_previous_kernel()) return;
  attention_gradient_k1_fusion0(blockIdx.x, q_in, attention_in, attention_gradient_out);
}

// attention_gradient_k2: 132 blocks of 384 threads, with 229632 bytes of shared memory.
//   q_in                    bfloat16[4, 16, 4096, 128]
//   k_in                    bfloat16[4, 16, 4096, 128]
//   v_in                    bfloat16[4, 16, 4096, 128]
//   attention_in            float32[4, 16, 4096]
//   attention2_in           float32[4, 16, 4096]
//   attention_gradient_in   float32[4, 16, 4096, 1]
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
    const float* __restrict__ attention_in,
    const float* __restrict__ attention2_in,
    const float* __restrict__ attention_gradient_in,
    gc::bfloat16* __restrict__ attention_gradient_out,
    const gc::TensorMap& query_map,
    const gc::TensorMap& grad_map,
    const gc::TensorMap& key_map,
    const gc::TensorMap& value_map) {
  using WorkTile = gc::WorkTile</*Batch=*/4, /*HeadsQ=*/16, /*HeadsK=*/16, /*SeqlenQ=*/4096, /*SeqlenK=*/4096, /*Causal=*/true,
                                gc::Owns::Queries, /*BlockM=*/128, /*BlockN=*/128>;
  const auto length = [&](const int64_t batch) {
    gc::Vector<int, 1> values;
    values[0] = 4096;
  return values;
  };
  const auto bias = [&](const int64_t batch, const int64_t head, const int64_t query, const int64_t key) {
    gc::Vector<float, 2> values;
    #pragma unroll
    for (int64_t i = 0; i < 2; ++i) {
      values[i] = 0.0f;
    }
  return values;
  };
  const auto select = [&](const int64_t batch, const int64_t head, const int64_t query, const int64_t key) {
    gc::Vector<bool, 2> values;
    #pragma unroll
    for (int64_t i = 0; i < 2; ++i) {
      values[i] = true;
    }
  return values;
  };
  const auto gain = [&](const int64_t batch) {
    gc::Vector<float, 1> values;
    values[0] = 1.0f;
  return values;
  };
  const gc::NoDropout<decltype(gain)> dropout{gain};
  const auto lse = [&](const int64_t batch, const int64_t head, const int64_t time) {
    gc::Vector<float, 1> values;
    const float attention_0 = attention_in[batch * 65536 + head * 4096 + time];
    values[0] = attention_0;
  return values;
  };
  const auto residual = [&](const int64_t batch, const int64_t head, const int64_t time) {
    gc::Vector<float, 1> values;
    const float attention_0 = attention2_in[batch * 65536 + head * 4096 + time];
    values[0] = attention_0;
  return values;
  };
  const auto delta = [&](const int64_t batch, const int64_t head, const int64_t time) {
    gc::Vector<float, 1> values;
    const float attention_gradient_0 = attention_gradient_in[batch * 65536 + head * 4096 + time];
    values[0] = attention_gradient_0;
  return values;
  };
  const gc::AttentionOutput<gc::bfloat16, 8, 4096, 128, 8388608, 524288, 128> query_result{attention_gradient_out};
  const gc::Softmax<gc::bfloat16, /*FoldsScale=*/true, gc::MaskedRows::Zeros, decltype(bias), decltype(select)> softmax{0.088388346f, bias, select};

  const gc::LiveExtents live{4, 4096, 4096};
  const auto scheduler = [&](auto visit) { WorkTile::for_each</*Blocks=*/132, /*Pairs=*/true>(tile, live, length, visit); };
  const auto compute = [&](auto& engine, const WorkTile& work) {
    gc::attention_backward_dq(engine, work, softmax, dropout, lse, residual, delta, query_result, gc::NoOutput{});
  };
  using Engine = gc::WgmmaAttention<gc::bfloat16, 128, 128, /*HeadDim=*/128, /*UnpaddedDim=*/128, /*Owned=*/2, /*OwnStages=*/1, /*Stages=*/4>;
  static_assert(Engine::shared_bytes <= 229632);
  Engine::run(scheduler, query_map, grad_map, key_map, value_map, compute);
}

extern "C" __global__ void __launch_bounds__(384, 1) attention_gradient_k2(
    const gc::bfloat16* __restrict__ q_in,
    const gc::bfloat16* __restrict__ k_in,
    const gc::bfloat16* __restrict__ v_in,
    const float* __restrict__ attention_in,
    const float* __restrict__ attention2_in,
    const float* __restrict__ attention_gradient_in,
    gc::bfloat16* __restrict__ attention_gradient_out,
    const __grid_constant__ gc::TensorMap query_map,
    const __grid_constant__ gc::TensorMap grad_map,
    const __grid_constant__ gc::TensorMap key_map,
    const __grid_constant__ gc::TensorMap value_map) {
  if (!gc::wait_for_previous_kernel()) return;
  attention_gradient_k2_fusion0(blockIdx.x, q_in, k_in, v_in, attention_in, attention2_in,
      attention_gradient_in, attention_gradient_out, query_map, grad_map, key_map, value_map);
}

// attention_gradient_k3: 132 blocks of 384 threads, with 229632 bytes of shared memory.
//   q_in                     bfloat16[4, 16, 4096, 128]
//   k_in                     bfloat16[4, 16, 4096, 128]
//   v_in                     bfloat16[4, 16, 4096, 128]
//   attention_in             float32[4, 16, 4096]
//   attention2_in            float32[4, 16, 4096]
//   attention_gradient_in    float32[4, 16, 4096, 1]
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
    const float* __restrict__ attention_in,
    const float* __restrict__ attention2_in,
    const float* __restrict__ attention_gradient_in,
    gc::bfloat16* __restrict__ attention_gradient_out,
    gc::bfloat16* __restrict__ attention_gradient2_out,
    const gc::TensorMap& query_map,
    const gc::TensorMap& grad_map,
    const gc::TensorMap& key_map,
    const gc::TensorMap& value_map) {
  using WorkTile = gc::WorkTile</*Batch=*/4, /*HeadsQ=*/16, /*HeadsK=*/16, /*SeqlenQ=*/4096, /*SeqlenK=*/4096, /*Causal=*/true,
                                gc::Owns::Keys, /*BlockM=*/128, /*BlockN=*/64>;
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
  const auto select = [&](const int64_t batch, const int64_t head, const int64_t query, const int64_t key) {
    gc::Vector<bool, 1> values;
    values[0] = true;
  return values;
  };
  const auto gain = [&](const int64_t batch) {
    gc::Vector<float, 1> values;
    values[0] = 1.0f;
  return values;
  };
  const gc::NoDropout<decltype(gain)> dropout{gain};
  const auto lse = [&](const int64_t batch, const int64_t head, const int64_t time) {
    gc::Vector<float, 2> values;
    const auto attention_0 = gc::load<2>(&attention_in[batch * 65536 + head * 4096 + time]);
    #pragma unroll
    for (int64_t i = 0; i < 2; ++i) {
      values[i] = attention_0[i];
    }
  return values;
  };
  const auto residual = [&](const int64_t batch, const int64_t head, const int64_t time) {
    gc::Vector<float, 2> values;
    const auto attention_0 = gc::load<2>(&attention2_in[batch * 65536 + head * 4096 + time]);
    #pragma unroll
    for (int64_t i = 0; i < 2; ++i) {
      values[i] = attention_0[i];
    }
  return values;
  };
  const auto delta = [&](const int64_t batch, const int64_t head, const int64_t time) {
    gc::Vector<float, 2> values;
    const auto attention_gradient_0 = gc::load<2>(&attention_gradient_in[batch * 65536 + head * 4096 + time]);
    #pragma unroll
    for (int64_t i = 0; i < 2; ++i) {
      values[i] = attention_gradient_0[i];
    }
  return values;
  };
  const gc::AttentionOutput<gc::bfloat16, 8, 4096, 128, 8388608, 524288, 128> key_result{attention_gradient_out};
  const gc::AttentionOutput<gc::bfloat16, 8, 4096, 128, 8388608, 524288, 128> value_result{attention_gradient2_out};
  const gc::Softmax<gc::bfloat16, /*FoldsScale=*/true, gc::MaskedRows::Zeros, decltype(bias), decltype(select)> softmax{0.088388346f, bias, select};

  const gc::LiveExtents live{4, 4096, 4096};
  const auto scheduler = [&](auto visit) { WorkTile::for_each</*Blocks=*/132, /*Pairs=*/true>(tile, live, length, visit); };
  const auto compute = [&](auto& engine, const WorkTile& work) {
    gc::attention_backward_dkdv(engine, work, softmax, dropout, lse, residual, delta, key_result, value_result);
  };
  using Engine = gc::WgmmaAttention<gc::bfloat16, 128, 64, /*HeadDim=*/128, /*UnpaddedDim=*/128, /*Owned=*/2, /*OwnStages=*/2, /*Stages=*/4>;
  static_assert(Engine::shared_bytes <= 229632);
  Engine::run(scheduler, key_map, value_map, query_map, grad_map, compute);
}

extern "C" __global__ void __launch_bounds__(384, 1) attention_gradient_k3(
    const gc::bfloat16* __restrict__ q_in,
    const gc::bfloat16* __restrict__ k_in,
    const gc::bfloat16* __restrict__ v_in,
    const float* __restrict__ attention_in,
    const float* __restrict__ attention2_in,
    const float* __restrict__ attention_gradient_in,
    gc::bfloat16* __restrict__ attention_gradient_out,
    gc::bfloat16* __restrict__ attention_gradient2_out,
    const __grid_constant__ gc::TensorMap query_map,
    const __grid_constant__ gc::TensorMap grad_map,
    const __grid_constant__ gc::TensorMap key_map,
    const __grid_constant__ gc::TensorMap value_map) {
  if (!gc::wait_for_previous_kernel()) return;
  attention_gradient_k3_fusion0(blockIdx.x, q_in, k_in, v_in, attention_in, attention2_in,
      attention_gradient_in, attention_gradient_out, attention_gradient2_out, query_map,
      grad_map, key_map, value_map);
}
