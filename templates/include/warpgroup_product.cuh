// A matrix product by wgmma. A producer has the copy engine fill a ring of stages, and a consumer
// warpgroup for every 64 rows multiplies them.
#pragma once

#include "hopper.cuh"
#include "product.cuh"
#include "team.cuh"
#include "tf32.cuh"

namespace gc {

// With two planes, the operands are the high and low parts of tf32.cuh. The blocks of a cluster lie
// one below the other, and each loads its share of b for all of them.
template <typename T, int Rows, int Columns, Direction LinesOfA, Direction LinesOfB, int Planes,
          int Stages, int Cluster>
class WarpgroupProduct {
  // A box holds one step's worth of 64 rows of a, or of 64 columns of b.
  static constexpr int box_bytes = 64 * 128, plane_bytes = (Rows + Columns) / 64 * box_bytes;
  static constexpr int stage_bytes = Planes * plane_bytes, consumer_warps = Rows / 16;
  static constexpr bool shifts_registers = Rows > 64;  // two warpgroups can have all they need

  static GC_INLINE char* a(int stage, int plane) { return shared<char>() + stage * stage_bytes + plane * plane_bytes; }
  static GC_INLINE char* b(int stage, int plane) { return a(stage, plane) + Rows / 64 * box_bytes; }
  static GC_INLINE char* strip(int warp) { return a(Stages, 0) + warp * strip_bytes; }
  static GC_INLINE Barrier* full(int stage) { return reinterpret_cast<Barrier*>(strip(consumer_warps)) + stage; }
  static GC_INLINE Barrier* empty(int stage) { return full(Stages + stage); }

  // Starts just before the first stage.
  struct Cursor {
    int stage = Stages - 1, parity = 1;

    GC_INLINE void advance() {
      if (++stage == Stages) stage = 0, parity ^= 1;
    }
  };

 public:
  static GC_INLINE void prepare() {
    if (threadIdx.x < Stages) {
      initialize(full(threadIdx.x), 1);
      initialize(empty(threadIdx.x), consumer_warps * Cluster);
      publish_barriers();
    }
    if constexpr (Cluster > 1) sync_cluster();
    else __syncthreads();
  }

  // The shuffle tells the compiler that a whole warp has the same answer.
  static GC_INLINE int warp() { return shuffle(int(threadIdx.x / 32), 0); }
  static GC_INLINE bool is_producer() { return warp() < 4; }

  class Producer : Cursor {
   public:
    GC_INLINE Producer() {
      if constexpr (shifts_registers) give_up_registers<24>();
    }

    GC_INLINE void claim_stage() {
      wait_for_next();
      arrive_expecting(full(this->stage), stage_bytes);
    }

    GC_INLINE void load_a(int plane, const TensorMap& map, int first_row, int k, int matrix) {
      load<Rows, LinesOfA, 1>(a(this->stage, plane), map, first_row, k, matrix);
    }

    GC_INLINE void load_b(int plane, const TensorMap& map, int first_column, int k, int matrix) {
      load<Columns, LinesOfB, Cluster>(b(this->stage, plane), map, first_column, k, matrix);
    }

    // A block must not end while another may still arrive at its barriers.
    GC_INLINE void wait_for_consumers() {
      for (int stage = 0; Cluster > 1 && stage < Stages; ++stage) wait_for_next();
    }

   private:
    GC_INLINE void wait_for_next() {
      this->advance();
      wait(empty(this->stage), this->parity ^ 1);
    }

    template <int Extent, Direction Lines, int Blocks>
    GC_INLINE void load(char* to, const TensorMap& map, int first, int k, int matrix) {
#pragma unroll
      for (int n = 0; n < Extent / 64; n += Blocks) {
        const int box = n + blockIdx.x % Blocks, position = first + 64 * box;
        if (box >= Extent / 64) break;
        load_box<Blocks>(to + box * box_bytes, map, Lines == along_k ? k : position,
                         Lines == along_k ? position : k, matrix, full(this->stage));
      }
    }
  };

  class Consumer : Cursor {
    using Sums = float[Columns / 2];

   public:
    GC_INLINE Consumer() : warp_(warp() - 4) {
      if constexpr (shifts_registers) take_registers<240>();
    }

    // A step's products are started before the last step's are waited for.
    GC_INLINE void multiply(int steps) {
      [[maybe_unused]] Sums highs, corrections;
      if constexpr (Planes == 2) for_each([&](int n) { sums_[n] = 0; });
#pragma unroll 1
      for (int step = 0; step < steps; ++step) {
        const int last_stage = this->stage;
        this->advance();
        wait(full(this->stage), this->parity);
        begin_products();
        if constexpr (Planes == 1) {
          start(sums_, 0, 0, step > 0);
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
          for_each([&](int n) { sums_[n] += highs[n]; });
        }
      }
      wait_for_products<0>();
      release(this->stage);
      pin(Planes == 1 ? sums_ : corrections);
      if constexpr (Planes == 2) for_each([&](int n) { sums_[n] = corrected(sums_[n], corrections[n]); });
    }

    template <typename Result, int Width, typename Finish, typename Index>
    GC_INLINE void deliver(Finish finish, Index first_row, Index first_column) const {
      deliver_strip<Result, Width, Columns>(sums_, strip(warp_), finish, first_row + 16 * warp_, first_column);
    }

   private:
    template <typename Visit>
    static GC_INLINE void for_each(Visit visit) {
#pragma unroll
      for (int n = 0; n < Columns / 2; ++n) visit(n);
    }

    // The descriptor of a quarter of a step: its address, the distances between boxes and between
    // groups of eight lines, all in units of 16 bytes, and the 128-byte swizzle.
    template <Direction Lines>
    static GC_INLINE uint64_t describe(const char* boxes, int quarter) {
      const uint32_t address = shared_address(boxes) % (1 << 18) / 16 + quarter * (Lines == along_k ? 2 : 128);
      return 1ull << 62 | uint64_t(1024 / 16) << 32 | (box_bytes / 16 << 16) + address;
    }

    GC_INLINE void start(Sums& sums, int plane_of_a, int plane_of_b, bool adds) const {
      const char* const rows = a(this->stage, plane_of_a) + warp_ / 4 * box_bytes;
#pragma unroll
      for (int quarter = 0; quarter < 4; ++quarter) {
        wgmma<T, LinesOfA == across_k, LinesOfB == across_k>(
            sums, describe<LinesOfA>(rows, quarter), describe<LinesOfB>(b(this->stage, plane_of_b), quarter),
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
    Sums sums_;
  };
};

}  // namespace gc
