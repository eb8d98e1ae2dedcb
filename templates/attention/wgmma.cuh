// The warp-specialized engine of attention on Hopper. A producer fills two pipelines by TMA, one with
// the block's own rows and one with the streamed tiles. Two consumer warpgroups each have 64 of the rows.
#pragma once

#include "attention/attention.cuh"
#include "pipeline.cuh"

namespace gc {

// Of `HeadDim`, only `UnpaddedDim` is not padding. A block owns rows of `Owned` arrays: Q, Q and dO, or K and V.
template <typename T, int BlockM, int BlockN, int HeadDim, int UnpaddedDim, int Owned, int OwnStages, int Stages>
class WgmmaAttention {
  static constexpr int warps = BlockM / 16, own_bytes = BlockM * HeadDim * 2, tile_bytes = BlockN * HeadDim * 2;
  static constexpr int stream_offset = OwnStages * Owned * own_bytes, staging_offset = stream_offset + Stages * tile_bytes;
  static constexpr int barriers_offset = staging_offset + warps * staging_bytes;

 public:
  using Acc = float;
  static constexpr int block_n = BlockN, head_dim = HeadDim;
  static constexpr int shared_bytes = barriers_offset + (2 * (OwnStages + Stages) + 2) * sizeof(Mbarrier);  // full, empty and turn

  template <typename Scheduler, typename Compute>
  static GC_INLINE void run(Scheduler scheduler, const TensorMap& own0, const TensorMap& own1,
                            const TensorMap& stream0, const TensorMap& stream1, Compute compute) {
    if (threadIdx.x < OwnStages + Stages) {
      mbarrier_init(full(threadIdx.x), 1);
      mbarrier_init(empty(threadIdx.x), warps);
      if (threadIdx.x < 2) mbarrier_init(turn(threadIdx.x), 4);
      fence_barrier_init();
    }
    __syncthreads();
    WgmmaAttention engine;
    if (engine.warp_ < 0) {
      warpgroup_reg_dealloc<24>();
      if (threadIdx.x == 0) scheduler([&](const auto& work) { engine.produce(work, own0, own1, stream0, stream1); });
    } else {
      warpgroup_reg_alloc<240>();
      scheduler([&](const auto& work) { compute(engine, work); });
    }
  }

  GC_INLINE int warp() const { return warp_; }
  GC_INLINE void* staging() const { return shared<char>() + staging_offset + warp_ * staging_bytes; }

  template <typename WorkTile>
  GC_INLINE void begin_work(const WorkTile&) {
    own_.advance();
    mbarrier_wait(full(Stages + own_.stage), own_.phase);
  }

  GC_INLINE void end_work() const { release(Stages + own_.stage); }

  // Returns the stage of the next streamed tile, once it is full. The two arrays' tiles alternate.
  template <int Array, typename WorkTile>
  GC_INLINE int wait_for_tile(const WorkTile&, int) {
    stream_.advance();
    mbarrier_wait(full(stream_.stage), stream_.phase);
    return stream_.stage;
  }

  // Ping-pong: the warpgroups take turns at the softmax, so that one's runs during the other's GEMMs.
  // Otherwise they would fall into step, and leave the tensor cores idle together.
  template <typename... Registers>
  GC_INLINE void begin_turn(Registers&... registers) {
    mbarrier_wait(turn(warp_ / 4), turns_++ % 2 ^ (warp_ < 4));
    (fence_operand(registers), ...);
  }

  template <typename... Registers>
  GC_INLINE void end_turn(Registers&... registers) const {
    (fence_operand(registers), ...);
    if (threadIdx.x % 32 == 0) mbarrier_arrive(turn(1 - warp_ / 4));
  }

  static GC_INLINE void release(int stage) {
    if (threadIdx.x % 32 == 0) mbarrier_arrive(empty(stage));
  }

  template <int Array>
  GC_INLINE void start_gemm_ss(float (&acc)[BlockN / 2], int stage) const {
    const uint64_t a = smem_descriptor(own(Array) + warp_ / 4 * box_bytes), b = smem_descriptor(tile(stage));
    wgmma_fence();
    unrolled<(UnpaddedDim + 15) / 16>([&](int k) {
      wgmma_ss<T, false, false>(acc, a + (k / 4 * BlockM * 8 + k % 4 * 2), b + (k / 4 * BlockN * 8 + k % 4 * 2), k > 0);
    });
    wgmma_commit();
  }

  static GC_INLINE auto to_fragment(const float (&acc)[BlockN / 2]) { return PackedFragment<T, BlockN / 2>(acc); }

  static GC_INLINE void start_gemm_rs(float (&acc)[HeadDim / 2], PackedFragment<T, BlockN / 2>& a, int stage) {
    const uint64_t b = smem_descriptor(tile(stage), BlockN * 128);
    fence_operand(acc), fence_operand(a.words);
    wgmma_fence();
    unrolled<BlockN / 16>([&](int k) { wgmma_rs<T>(acc, a.words + 4 * k, b + k * 128); });
    wgmma_commit();
  }

  // Waits until no more than `Pending` GEMMs are under way, none of which uses the `registers`.
  template <int Pending, typename... Registers>
  static GC_INLINE void wait_for_gemms(Registers&... registers) {
    wgmma_wait<Pending>();
    (fence_operand(registers), ...);
  }

 private:
  GC_INLINE char* own(int array) const { return shared<char>() + (own_.stage * Owned + array) * own_bytes; }
  static GC_INLINE char* tile(int stage) { return shared<char>() + stream_offset + stage * tile_bytes; }
  static GC_INLINE Mbarrier* full(int stage) { return reinterpret_cast<Mbarrier*>(shared<char>() + barriers_offset) + stage; }
  static GC_INLINE Mbarrier* empty(int stage) { return full(OwnStages + Stages + stage); }
  static GC_INLINE Mbarrier* turn(int warpgroup) { return empty(OwnStages + Stages + warpgroup); }

  template <typename WorkTile>
  GC_INLINE void produce(const WorkTile& work, const TensorMap& own0, const TensorMap& own1,
                         const TensorMap& stream0, const TensorMap& stream1) {
    Mbarrier* const ready = acquire(own_, Stages, Owned * own_bytes);
    unrolled<Owned>([&](int n) { load_boxes<BlockM>(own(n), n ? own1 : own0, work.batch, work.head, work.first, ready); });
#pragma unroll 1
    for (int n = 0; n < 2 * work.steps(); ++n) {
      Mbarrier* const arrived = acquire(stream_, 0, tile_bytes);
      load_boxes<BlockN>(tile(stream_.stage), n % 2 ? stream1 : stream0, work.batch, work.stream_head(n / 2), work.stream_first(n / 2), arrived);
    }
  }

  template <int Count>
  static GC_INLINE Mbarrier* acquire(PipelineState<Count>& state, int first_stage, int bytes) {
    state.advance();
    mbarrier_wait(empty(first_stage + state.stage), state.phase ^ 1);
    mbarrier_arrive_expect_tx(full(first_stage + state.stage), bytes);
    return full(first_stage + state.stage);
  }

  // A tile is all its rows' first 128 bytes, and then their second.
  template <int Rows>
  static GC_INLINE void load_boxes(char* to, const TensorMap& map, int batch, int head, int first, Mbarrier* barrier) {
    unrolled<Rows / 64 * HeadDim / 64>([&](int n) {
      tma_load(to + n * box_bytes, map, n / (Rows / 64) * 64, first + n % (Rows / 64) * 64, head, batch, barrier);
    });
  }

  const int warp_ = uniform_warp() - 4;
  unsigned turns_ = 0;
  PipelineState<OwnStages> own_;
  PipelineState<Stages> stream_;
};

}  // namespace gc
