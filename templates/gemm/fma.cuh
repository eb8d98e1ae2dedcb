// The pieces of a register-tiled SIMT GEMM by FMA, for blocks of 256 threads. fma.cu.j2 has the mainloop.
#pragma once

#include "math.cuh"
#include "gemm/common.cuh"

namespace gc {

// BlockMN x BlockK elements of an operand, on their way through registers to shared memory, which is
// double-buffered. There they are MN-major, whatever the operand's `Order`.
template <typename T, int BlockMN, int BlockK, int Width, Major Order>
class FmaOperandTile {
  static constexpr int pitch = BlockMN + 4;  // spreads a transposing store over the banks

 public:
  static constexpr int shared_bytes = 2 * BlockK * pitch * sizeof(T);  // both stages

  GC_INLINE explicit FmaOperandTile(T* memory) : memory_(memory) {}
  GC_INLINE T* end() const { return at(2, 0); }
  GC_INLINE T* at(int stage, int k) const { return memory_ + (stage * BlockK + k) * pitch; }

  template <typename Load, typename Index, typename K>
  GC_INLINE void load_global(Load load, Index first_mn, K first_k) {
#pragma unroll
    for (int n = 0; n < count; ++n) held_[n] = load(first_mn + mn(n), first_k + k(n));
  }

  GC_INLINE void store_shared(int stage) const {
#pragma unroll
    for (int n = 0; n < count; ++n) {
      if constexpr (Order == Major::MN) {
        store(at(stage, k(n)) + mn(n), held_[n]);
      } else {
#pragma unroll
        for (int i = 0; i < Width; ++i) at(stage, k(n) + i)[mn(n)] = held_[n][i];
      }
    }
  }

 private:
  static constexpr int count = BlockMN * BlockK / Width / 256;
  static constexpr int lanes_k = 16 / Width;  // along k, neighbouring threads read whole sectors of a cache line

  static GC_INLINE int mn(int n) {
    const unsigned v = n * 256 + threadIdx.x % 256;
    return Order == Major::K ? v / lanes_k % BlockMN : v * Width % BlockMN;
  }

  static GC_INLINE int k(int n) {
    const unsigned v = n * 256 + threadIdx.x % 256;
    return Order == Major::K ? v / (lanes_k * BlockMN) * 16 + v % lanes_k * Width : v * Width / BlockMN;
  }

  T* const memory_;
  Vector<T, Width> held_[count];
};

// The accumulators of a BlockM x BlockN tile. A thread holds 4 x 4 squares of it, spread out so that a
// warp's reads of shared memory are contiguous. A small tile is sliced-K: threads left over form further
// slices, which share out k. The fragments of each k are loaded while those of the k before are multiplied.
template <typename T, int BlockM, int BlockN, int BlockK, int ThreadM, int ThreadN>
class FmaGemm {
  static constexpr int squares_m = ThreadM / 4, squares_n = ThreadN / 4, pass_m = BlockM / squares_m;
  static constexpr int threads_n = BlockN / ThreadN;
  static constexpr int slice_threads = BlockM / ThreadM * threads_n, k_slices = 256 / slice_threads, slice_k = BlockK / k_slices;
  static constexpr int lanes_n = BlockM / ThreadM < 8 ? 8 : 4, warps_n = threads_n / lanes_n;
  static_assert(slice_k % 2 == 0 && threads_n % lanes_n == 0 && BlockM / ThreadM % (32 / lanes_n) == 0);

 public:
  static constexpr int count = ThreadM * ThreadN;
  static constexpr int shared_bytes = k_slices * pass_m * BlockN * sizeof(T);  // the epilogue's, in place of the stages

  template <typename A, typename B>
  GC_INLINE void prologue(const A& a, const B& b) { load_fragments(a, b, 0, 0); }

  template <typename A, typename B>
  GC_INLINE void multiply_all_but_last(const A& a, const B& b, int stage) {
#pragma unroll
    for (int k = 0; k < slice_k - 1; ++k) load_fragments(a, b, stage, k + 1), outer_product(k);
  }

  template <typename A, typename B>
  GC_INLINE void multiply_last(const A& a, const B& b, int next_stage) {
    load_fragments(a, b, next_stage, 0), outer_product(slice_k - 1);
  }

  // `visit(n, sum)` for each of the thread's accumulators.
  template <typename Visit>
  GC_INLINE void for_each(Visit visit) {
#pragma unroll
    for (int n = 0; n < count; ++n) visit(n, acc_[n / ThreadN][n / 4 % squares_n][n % 4]);
  }

  // Adds the slices in order and runs the `epilogue` on each vector of the tile. The accumulators cross
  // shared memory `pass_m` rows at a time, so that the epilogue's accesses are coalesced.
  template <int Width, typename Epilogue, typename Index>
  GC_INLINE void run_epilogue(Epilogue epilogue, Index first_row, Index first_column) const {
    T* const staging = shared<T>();
#pragma unroll
    for (int y = 0; y < squares_m; ++y) {
      __syncthreads();
#pragma unroll
      for (int n = 0; n < 4 * squares_n; ++n) {
        const int r = n / squares_n, x = n % squares_n;
        store(staging + (slice() * pass_m + row() + r) * BlockN + column(x), acc_[4 * y + r][x]);
      }
      __syncthreads();
#pragma unroll 4
      for (int at = threadIdx.x * Width; at < pass_m * BlockN; at += 256 * Width) {
        const auto finish = epilogue(first_row + y * pass_m + at / BlockN, first_column + at % BlockN);
        Vector<T, Width> total = load<Width>(staging + at);
#pragma unroll
        for (int other = 1; other < k_slices; ++other) {
          const auto partial = load<Width>(staging + other * pass_m * BlockN + at);
#pragma unroll
          for (int i = 0; i < Width; ++i) total[i] = add(total[i], partial[i]);
        }
        finish(total);
      }
    }
  }

 private:
  // Lanes lie in squares of four. Shared memory serves such a warp's vectors in half the cycles.
  static GC_INLINE int slice() { return threadIdx.x % 256 / slice_threads; }
  static GC_INLINE int row() {
    const unsigned warp = threadIdx.x % slice_threads / 32, lane = threadIdx.x % 32;
    return (warp / warps_n * (32 / lanes_n) + lane / (2 * lanes_n) * 2 + lane % 2) * 4;
  }
  static GC_INLINE int column(int x) {
    return (x * threads_n + threadIdx.x / 32 % warps_n * lanes_n + threadIdx.x / 2 % lanes_n) * 4;
  }

  template <typename A, typename B>
  GC_INLINE void load_fragments(const A& a, const B& b, int stage, int k) {
#pragma unroll
    for (int y = 0; y < squares_m; ++y) a_fragments_[k % 2][y] = load<4>(a.at(stage, slice() * slice_k + k) + y * pass_m + row());
#pragma unroll
    for (int x = 0; x < squares_n; ++x) b_fragments_[k % 2][x] = load<4>(b.at(stage, slice() * slice_k + k) + column(x));
  }

  // A serpentine order, along one row and back along the next: each FMA reuses an operand of the one before.
  GC_INLINE void outer_product(int k) {
#pragma unroll
    for (int n = 0; n < count; ++n) {
      const int r = n / ThreadN, c = r % 2 ? ThreadN - 1 - n % ThreadN : n % ThreadN;
      T& sum = acc_[r][c / 4][c % 4];
      sum = multiply_add(a_fragments_[k % 2][r / 4][r % 4], b_fragments_[k % 2][c / 4][c % 4], sum);
    }
  }

  Vector<T, 4> acc_[ThreadM][squares_n] = {}, a_fragments_[2][squares_m], b_fragments_[2][squares_n];
};

}  // namespace gc
