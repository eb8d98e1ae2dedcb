// A warp-specialized, persistent GEMM by wgmma. A producer warpgroup fills the pipeline's stages by
// TMA, and a consumer warpgroup for every 64 rows of the tile multiplies them.
#pragma once

#include "ampere.cuh"
#include "gemm/common.cuh"
#include "pipeline.cuh"
#include "tf32.cuh"

namespace gc {

// How two consumer warpgroups share the work. Cooperative ones each take 64 rows of every tile.
// Ping-pong ones take whole tiles in turn, so that one's mainloop runs during the other's epilogue.
enum class Schedule { Cooperative, Pingpong };

// A matrix that TMA finds by its coordinates.
struct TiledOperand {
  const TensorMap& map;
  int matrix;

  template <int Multicast>
  GC_INLINE void load(void* to, int x, int y, Mbarrier* barrier) const { tma_load<Multicast>(to, map, x, y, matrix, barrier); }
};

// Along one axis, tap t of window w lies at Lower + w * Stride + t * Dilation.
template <int Windows, int Taps, int Lower, int Stride, int Dilation>
struct WindowAxis {
  static constexpr unsigned windows = Windows, taps = Taps;
  static GC_INLINE int corner(unsigned window) { return Lower + int(window) * Stride; }
  static GC_INLINE int offset(unsigned tap) { return tap * Dilation; }
};

// The im2col matrix of an image, which has a row for each window, and a column for each tap and channel.
template <unsigned Channels, typename X, typename Y>
struct Im2colOperand {
  const TensorMap& map;

  template <int Multicast>
  GC_INLINE void load(void* to, unsigned column, unsigned window, Mbarrier* barrier) const {
    const unsigned tap = minimum(column / Channels, X::taps * Y::taps - 1), line = window / X::windows;  // past the end are zeros
    tma_load_im2col<Multicast>(to, map, column - tap * Channels, X::corner(window % X::windows), Y::corner(line % Y::windows),
                               line / Y::windows, X::offset(tap % X::taps), Y::offset(tap / X::taps), barrier);
  }
};

// With two `Planes`, the operands are the high and low parts of 3xTF32 (tf32.cuh). A cluster's `ClusterM`
// blocks lie along m, so they need the same tile of B: each loads its share, and multicasts it. With
// `Gathers`, all the producer's threads copy vectors of windows that TMA cannot address, by cp.async.
template <typename T, int BlockM, int BlockN, Major MajorA, Major MajorB, int Planes,
          int Stages, int ClusterM, bool Gathers, Schedule Warpgroups>
class WgmmaGemm {
  // A box holds one step's worth of 64 rows of A, or of 64 columns of B.
  static constexpr int loaded_n = (BlockN + 63) / 64 * 64;
  static constexpr int plane_bytes = (BlockM + loaded_n) / 64 * box_bytes;
  static constexpr int stage_bytes = Planes * plane_bytes, consumer_warps = BlockM / 16;
  static constexpr bool is_pingpong = Warpgroups == Schedule::Pingpong;
  static_assert(!is_pingpong || (BlockM == 128 && Planes == 1));
  static constexpr int staging_offset = Stages * stage_bytes;
  static constexpr int barriers_offset = staging_offset + consumer_warps * staging_bytes;
  static constexpr int m_boxes = is_pingpong ? 2 : 1;  // the boxes of A that a consumer has
  static constexpr bool reallocates_registers = BlockM > 64;  // two warpgroups can have all they need

  static GC_INLINE char* a(int stage, int plane) { return shared<char>() + stage * stage_bytes + plane * plane_bytes; }
  static GC_INLINE char* b(int stage, int plane) { return a(stage, plane) + BlockM / 64 * box_bytes; }
  static GC_INLINE char* staging(int warp) { return shared<char>() + staging_offset + warp * staging_bytes; }
  static GC_INLINE Mbarrier* full(int stage) { return reinterpret_cast<Mbarrier*>(shared<char>() + barriers_offset) + stage; }
  static GC_INLINE Mbarrier* empty(int stage) { return full(Stages + stage); }
  static GC_INLINE Mbarrier* turn(int consumer) { return empty(Stages + consumer); }

 public:
  static constexpr int shared_bytes = barriers_offset + (2 * Stages + 2) * sizeof(Mbarrier);  // full, empty and turn

  static GC_INLINE void init_pipeline() {
    if (threadIdx.x < Stages) {
      mbarrier_init(full(threadIdx.x), Gathers ? 1 + 128 : 1);
      mbarrier_init(empty(threadIdx.x), consumer_warps / m_boxes * ClusterM);
      if (is_pingpong && threadIdx.x < 2) mbarrier_init(turn(threadIdx.x), 4);
      fence_barrier_init();
    }
    if constexpr (ClusterM > 1) sync_cluster_relaxed();
    else __syncthreads();
  }

  static GC_INLINE bool is_producer() { return uniform_warp() < 4; }

  class Producer : PipelineState<Stages> {
   public:
    GC_INLINE Producer() {
      if constexpr (reallocates_registers) warpgroup_reg_dealloc<Gathers ? 56 : 24>();
    }

    // Waits for the next stage to be empty, and tells its full mbarrier how many bytes TMA will bring.
    GC_INLINE void acquire(int bytes) {
      wait_for_empty();
      if (!Gathers || threadIdx.x == 0) mbarrier_arrive_expect_tx(full(this->stage), bytes);
    }

    template <typename Operand>
    GC_INLINE void tma_load_a(int plane, Operand operand, int first_row, int k) {
      load_boxes<BlockM, MajorA, 1>(a(this->stage, plane), operand, first_row, k);
    }

    template <typename Operand>
    GC_INLINE void tma_load_b(int plane, Operand operand, int first_column, int k) {
      load_boxes<loaded_n, MajorB, ClusterM>(b(this->stage, plane), operand, first_column, k);
    }

    // `find(mn, k)` gives the `Im2colSource` of each vector.
    template <typename Find>
    GC_INLINE void im2col_load_a(int plane, Find find, int first_row, int k) {
      load_im2col<BlockM, MajorA>(a(this->stage, plane), find, first_row, k);
    }

    template <typename Find>
    GC_INLINE void im2col_load_b(int plane, Find find, int first_column, int k) {
      load_im2col<loaded_n, MajorB>(b(this->stage, plane), find, first_column, k);
    }

    GC_INLINE void commit_im2col() { cp_async_mbarrier_arrive(full(this->stage)); }

    // A block must not end while its copies, or another block, may still arrive at its mbarriers.
    GC_INLINE void tail() {
      for (int stage = 0; (ClusterM > 1 || Gathers) && stage < Stages; ++stage) wait_for_empty();
    }

   private:
    GC_INLINE void wait_for_empty() {
      this->advance();
      mbarrier_wait(empty(this->stage), this->phase ^ 1);
    }

    template <int BlockMN, Major Order, int Multicast, typename Operand>
    GC_INLINE void load_boxes(char* to, Operand operand, int first_mn, int k) {
      if (Gathers && threadIdx.x != 0) return;
#pragma unroll
      for (int n = 0; n < BlockMN / 64; n += Multicast) {
        const int box = n + blockIdx.x % Multicast, mn = first_mn + 64 * box;
        if (box >= BlockMN / 64) break;
        operand.template load<Multicast>(to + box * box_bytes, Order == Major::K ? k : mn, Order == Major::K ? mn : k, full(this->stage));
      }
    }

    // Eight threads share a box's row of 128 bytes, and swizzle it as TMA would.
    template <int BlockMN, Major Order, typename Find>
    static GC_INLINE void load_im2col(char* to, Find find, int first_mn, int k) {
      const int row = threadIdx.x / 8, at = threadIdx.x % 8 * (16 / sizeof(T));
      to += row * 128 + (threadIdx.x % 8 ^ row % 8) * 16;
#pragma unroll
      for (int n = 0; n < BlockMN; n += 16) {
        const Im2colSource from = Order == Major::K ? find(first_mn + n + row, k + at) : find(first_mn + n / 64 * 64 + at, k + n % 64 + row);
        cp_async(to + n * 128, from.address, 16 * from.is_inside);
      }
    }
  };

  class Consumer : PipelineState<Stages> {
    using Accumulators = float[BlockN / 2];

   public:
    GC_INLINE Consumer() : warp_(uniform_warp() - 4) {
      if constexpr (reallocates_registers) warpgroup_reg_alloc<Gathers ? 224 : 240>();
    }

    // Ping-pong: whether the next tile is this consumer's. If so, it waits until the other has its last stage.
    GC_INLINE bool takes_turn(int steps) {
      const int warpgroup = warp_ / 4;
      const bool is_own = tiles_++ % 2 == warpgroup;
      if (is_own) mbarrier_wait(turn(warpgroup), tiles_ / 2 % 2 ^ 1);
      else this->skip(steps);
      return is_own;
    }

    // A step's wgmmas are started before the last step's are waited for, so the tensor cores never drain.
    GC_INLINE void mainloop(int steps) {
      [[maybe_unused]] Accumulators highs, corrections;
      if constexpr (Planes == 2) unrolled<BlockN / 2>([&](int n) { acc_[0][n] = 0; });
#pragma unroll 1
      for (int step = 0; step < steps; ++step) {
        const int last_stage = this->stage;
        this->advance();
        mbarrier_wait(full(this->stage), this->phase);
        if constexpr (Gathers) fence_proxy_async();
        wgmma_fence();
        if constexpr (Planes == 1) {
#pragma unroll
          for (int m_box = 0; m_box < m_boxes; ++m_box) start_wgmmas(acc_[m_box], 0, 0, step > 0, m_box);
        } else {
          start_wgmmas(highs, 0, 0, false);
          wgmma_commit();
          start_wgmmas(corrections, 0, 1, step > 0);
          start_wgmmas(corrections, 1, 0, true);
        }
        wgmma_commit();
        wgmma_wait<1>();
        if (step > 0) release(last_stage);
        if constexpr (Planes == 2) {
          fence_operand(highs);
          unrolled<BlockN / 2>([&](int n) { acc_[0][n] += highs[n]; });
        }
      }
      if (is_pingpong && threadIdx.x % 32 == 0) mbarrier_arrive(turn(1 - warp_ / 4));
      wgmma_wait<0>();
      release(this->stage);
#pragma unroll
      for (Accumulators& acc : acc_) fence_operand(Planes == 1 ? acc : corrections);
      if constexpr (Planes == 2) unrolled<BlockN / 2>([&](int n) { acc_[0][n] = add_correction(acc_[0][n], corrections[n]); });
    }

    // Has L2 fetch this warp's rows of an M x N array, which the epilogue will read.
    template <int64_t M, int64_t N, typename Element, typename Index>
    GC_INLINE void prefetch_rows(const Element* array, Index first_row, Index first_column) const {
      constexpr int cache_line = 128 / sizeof(Element);
      const Index row = first_row + own_row(threadIdx.x / 16 % m_boxes) + threadIdx.x % 16;
#pragma unroll
      for (int n = 0; n < BlockN; n += 2 / m_boxes * cache_line) {
        const int at = n + threadIdx.x % 32 / (16 * m_boxes) * cache_line;
        if (row < M && at < BlockN && first_column + at < N) prefetch(array + row * N + first_column + at);
      }
    }

    template <typename Result, int Width, int Overlap, typename Epilogue, typename Index>
    GC_INLINE void run_epilogue(Epilogue epilogue, Index first_row, Index first_column) const {
#pragma unroll
      for (int m_box = 0; m_box < m_boxes; ++m_box) {
        warp_epilogue<Result, Width, BlockN, Overlap>(acc_[m_box], staging(warp_), epilogue,
                                                      first_row + own_row(m_box), first_column);
      }
    }

   private:
    GC_INLINE int own_row(int m_box) const { return 16 * (is_pingpong ? warp_ % 4 + 4 * m_box : warp_); }

    template <Major Order>
    static GC_INLINE uint64_t descriptor(const char* boxes, int k_quarter) {
      return smem_descriptor(boxes + k_quarter * (Order == Major::K ? 32 : 16 * 128));
    }

    GC_INLINE void start_wgmmas(Accumulators& acc, int plane_a, int plane_b, bool accumulates, int m_box = 0) const {
      const char* const rows = a(this->stage, plane_a) + (is_pingpong ? m_box : warp_ / 4) * box_bytes;
#pragma unroll
      for (int k_quarter = 0; k_quarter < 4; ++k_quarter) {
        wgmma_ss<T, MajorA == Major::MN, MajorB == Major::MN>(
            acc, descriptor<MajorA>(rows, k_quarter), descriptor<MajorB>(b(this->stage, plane_b), k_quarter),
            accumulates || k_quarter > 0);
      }
    }

    static GC_INLINE void release(int stage) {
      const int lane = threadIdx.x % 32;
      if (lane >= ClusterM) return;
      if constexpr (ClusterM > 1) mbarrier_arrive_remote(empty(stage), lane);
      else mbarrier_arrive(empty(stage));
    }

    const int warp_;
    unsigned tiles_ = 0;
    Accumulators acc_[m_boxes];
  };
};

}  // namespace gc
