// A matrix product by wgmma. A producer has the copy engine fill a ring of stages, and a consumer
// warpgroup for every 64 rows multiplies them.
#pragma once

#include "ampere.cuh"
#include "gemm/common.cuh"
#include "pipeline.cuh"
#include "tf32.cuh"

namespace gc {

// With two planes, the operands are the high and low parts of tf32.cuh. The blocks of a cluster lie
// one below the other, and each loads its share of b for all of them. If it `Gathers` an operand, all
// the producer's threads copy vectors of that. Consumers that `TakeTurns` each have whole tiles, so
// that one multiplies during the other's epilogue.
template <typename T, int Rows, int Columns, Direction LinesOfA, Direction LinesOfB, int Planes,
          int Stages, int Cluster, bool Gathers = false, bool TakeTurns = false>
class WarpgroupProduct {
  // A box holds one step's worth of 64 rows of a, or of 64 columns of b.
  static constexpr int plane_bytes = (Rows + Columns) / 64 * box_bytes;
  static constexpr int stage_bytes = Planes * plane_bytes, consumer_warps = Rows / 16;
  static_assert(!TakeTurns || (Rows == 128 && Planes == 1));
  static constexpr int layers = TakeTurns ? 2 : 1;  // the boxes of a that a consumer has
  static constexpr bool shifts_registers = Rows > 64;  // two warpgroups can have all they need

  static GC_INLINE char* a(int stage, int plane) { return shared<char>() + stage * stage_bytes + plane * plane_bytes; }
  static GC_INLINE char* b(int stage, int plane) { return a(stage, plane) + Rows / 64 * box_bytes; }
  static GC_INLINE char* strip(int warp) { return a(Stages, 0) + warp * strip_bytes; }
  static GC_INLINE Barrier* full(int stage) { return reinterpret_cast<Barrier*>(strip(consumer_warps)) + stage; }
  static GC_INLINE Barrier* empty(int stage) { return full(Stages + stage); }
  static GC_INLINE Barrier* turn(int consumer) { return empty(Stages + consumer); }

 public:
  static GC_INLINE void prepare() {
    if (threadIdx.x < Stages) {
      initialize(full(threadIdx.x), Gathers ? 1 + 128 : 1);
      initialize(empty(threadIdx.x), consumer_warps / layers * Cluster);
      if (TakeTurns && threadIdx.x < 2) initialize(turn(threadIdx.x), 4);
      publish_barriers();
    }
    if constexpr (Cluster > 1) meet_cluster();
    else __syncthreads();
  }

  static GC_INLINE bool is_producer() { return uniform_warp() < 4; }

  class Producer : Cursor<Stages> {
   public:
    GC_INLINE Producer() {
      if constexpr (shifts_registers) give_up_registers<Gathers ? 56 : 24>();
    }

    // The copy engine will bring so many bytes.
    GC_INLINE void claim_stage(int bytes) {
      wait_for_next();
      if (!Gathers || threadIdx.x == 0) arrive_expecting(full(this->stage), bytes);
    }

    GC_INLINE void load_a(int plane, const TensorMap& map, int first_row, int k, int matrix) {
      load<Rows, LinesOfA, 1>(a(this->stage, plane), map, first_row, k, matrix);
    }

    GC_INLINE void load_b(int plane, const TensorMap& map, int first_column, int k, int matrix) {
      load<Columns, LinesOfB, Cluster>(b(this->stage, plane), map, first_column, k, matrix);
    }

    // `find(position, k)` gives the `Source` of each vector.
    template <typename Find>
    GC_INLINE void gather_a(int plane, Find find, int first_row, int k) {
      gather<Rows, LinesOfA>(a(this->stage, plane), find, first_row, k);
    }

    template <typename Find>
    GC_INLINE void gather_b(int plane, Find find, int first_column, int k) {
      gather<Columns, LinesOfB>(b(this->stage, plane), find, first_column, k);
    }

    GC_INLINE void end_gathers() { arrive_after_copies(full(this->stage)); }

    // A block must not end while its copies, or another block, may still arrive at its barriers.
    GC_INLINE void wait_for_consumers() {
      for (int stage = 0; (Cluster > 1 || Gathers) && stage < Stages; ++stage) wait_for_next();
    }

   private:
    GC_INLINE void wait_for_next() {
      this->advance();
      wait(empty(this->stage), this->parity ^ 1);
    }

    template <int Extent, Direction Lines, int Blocks>
    GC_INLINE void load(char* to, const TensorMap& map, int first, int k, int matrix) {
      if (Gathers && threadIdx.x != 0) return;
#pragma unroll
      for (int n = 0; n < Extent / 64; n += Blocks) {
        const int box = n + blockIdx.x % Blocks, position = first + 64 * box;
        if (box >= Extent / 64) break;
        load_box<Blocks>(to + box * box_bytes, map, Lines == along_k ? k : position,
                         Lines == along_k ? position : k, matrix, full(this->stage));
      }
    }

    // Eight threads share a line, and swizzle it as the copy engine would.
    template <int Extent, Direction Lines, typename Find>
    static GC_INLINE void gather(char* to, Find find, int first, int k) {
      const int own = threadIdx.x / 8, at = threadIdx.x % 8 * (16 / sizeof(T));
      to += own * 128 + (threadIdx.x % 8 ^ own % 8) * 16;
#pragma unroll
      for (int n = 0; n < Extent; n += 16) {
        const Source from = Lines == along_k ? find(first + n + own, k + at) : find(first + n / 64 * 64 + at, k + n % 64 + own);
        copy_async(to + n * 128, from.address, 16 * from.is_inside);
      }
    }
  };

  class Consumer : Cursor<Stages> {
    using Sums = float[Columns / 2];

   public:
    GC_INLINE Consumer() : warp_(uniform_warp() - 4) {
      if constexpr (shifts_registers) take_registers<Gathers ? 224 : 240>();
    }

    // Whether the next tile is this consumer's. If so, it waits until the other has its last stage.
    GC_INLINE bool takes_turn(int steps) {
      const int number = warp_ / 4;
      const bool is_own = tiles_++ % 2 == number;
      if (is_own) wait(turn(number), tiles_ / 2 % 2 ^ 1);
      else this->skip(steps);
      return is_own;
    }

    // A step's products are started before the last step's are waited for.
    GC_INLINE void multiply(int steps) {
      [[maybe_unused]] Sums highs, corrections;
      if constexpr (Planes == 2) for_each([&](int n) { sums_[0][n] = 0; });
#pragma unroll 1
      for (int step = 0; step < steps; ++step) {
        const int last_stage = this->stage;
        this->advance();
        wait(full(this->stage), this->parity);
        if constexpr (Gathers) show_copies_to_products();
        begin_products();
        if constexpr (Planes == 1) {
#pragma unroll
          for (int layer = 0; layer < layers; ++layer) start(sums_[layer], 0, 0, step > 0, layer);
        } else {
          start(highs, 0, 0, false);
          commit_products();
          start(corrections, 0, 1, step > 0);
          start(corrections, 1, 0, true);
        }
        commit_products();
        wait_for_products<1>();
        if (step > 0) release(last_stage);
        if constexpr (Planes == 2) {
          pin(highs);
          for_each([&](int n) { sums_[0][n] += highs[n]; });
        }
      }
      if (TakeTurns && threadIdx.x % 32 == 0) arrive(turn(1 - warp_ / 4));
      wait_for_products<0>();
      release(this->stage);
#pragma unroll
      for (Sums& sums : sums_) pin(Planes == 1 ? sums : corrections);
      if constexpr (Planes == 2) for_each([&](int n) { sums_[0][n] = corrected(sums_[0][n], corrections[n]); });
    }

    // Has L2 fetch this warp's rows of an M x N array, which the epilogue will read.
    template <int64_t M, int64_t N, typename Element, typename Index>
    GC_INLINE void expect(const Element* array, Index first_row, Index first_column) const {
      constexpr int line = 128 / sizeof(Element);
      const Index row = first_row + own_row(threadIdx.x / 16 % layers) + threadIdx.x % 16;
#pragma unroll
      for (int n = 0; n < Columns; n += 2 / layers * line) {
        const int at = n + threadIdx.x % 32 / (16 * layers) * line;
        if (row < M && at < Columns && first_column + at < N) prefetch(array + row * N + first_column + at);
      }
    }

    template <typename Result, int Width, int Overlap, typename Epilogue, typename Index>
    GC_INLINE void deliver(Epilogue epilogue, Index first_row, Index first_column) const {
#pragma unroll
      for (int layer = 0; layer < layers; ++layer) {
        deliver_strip<Result, Width, Columns, Overlap>(sums_[layer], strip(warp_), epilogue,
                                                       first_row + own_row(layer), first_column);
      }
    }

   private:
    GC_INLINE int own_row(int layer) const { return 16 * (TakeTurns ? warp_ % 4 + 4 * layer : warp_); }

    template <typename Visit>
    static GC_INLINE void for_each(Visit visit) {
#pragma unroll
      for (int n = 0; n < Columns / 2; ++n) visit(n);
    }

    template <Direction Lines>
    static GC_INLINE uint64_t quarter_of(const char* boxes, int quarter) {
      return describe(boxes + quarter * (Lines == along_k ? 32 : 16 * 128));
    }

    GC_INLINE void start(Sums& sums, int plane_of_a, int plane_of_b, bool adds, int layer = 0) const {
      const char* const rows = a(this->stage, plane_of_a) + (TakeTurns ? layer : warp_ / 4) * box_bytes;
#pragma unroll
      for (int quarter = 0; quarter < 4; ++quarter) {
        wgmma<T, LinesOfA == across_k, LinesOfB == across_k>(
            sums, quarter_of<LinesOfA>(rows, quarter), quarter_of<LinesOfB>(b(this->stage, plane_of_b), quarter),
            adds || quarter > 0);
      }
    }

    static GC_INLINE void release(int stage) {
      const int lane = threadIdx.x % 32;
      if (lane >= Cluster) return;
      if constexpr (Cluster > 1) arrive_at(empty(stage), lane);
      else arrive(empty(stage));
    }

    const int warp_;
    unsigned tiles_ = 0;
    Sums sums_[layers];
  };
};

}  // namespace gc
