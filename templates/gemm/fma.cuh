// The pieces of a register-tiled matrix product by FMA, for blocks of 256 threads.
#pragma once

#include "math.cuh"
#include "gemm/common.cuh"

namespace gc {

// Extent x Depth elements of an operand, on their way through registers to shared memory. There
// they lie with k outermost, whichever way the operand's vectors run.
template <typename T, int Extent, int Depth, int Width, Direction Vectors>
class Panel {
 public:
  GC_INLINE explicit Panel(T* memory) : memory_(memory) {}
  GC_INLINE T* end() const { return at(2, 0); }
  GC_INLINE T* at(int stage, int k) const { return memory_ + (stage * Depth + k) * pitch; }

  template <typename Load, typename Index, typename K>
  GC_INLINE void fetch(Load load, Index first, K first_k) {
#pragma unroll
    for (int n = 0; n < count; ++n) held_[n] = load(first + position(n), first_k + k(n));
  }

  GC_INLINE void commit(int stage) const {
#pragma unroll
    for (int n = 0; n < count; ++n) {
      if constexpr (Vectors == across_k) {
        store(at(stage, k(n)) + position(n), held_[n]);
      } else {
#pragma unroll
        for (int i = 0; i < Width; ++i) at(stage, k(n) + i)[position(n)] = held_[n][i];
      }
    }
  }

 private:
  static constexpr int pitch = Extent + 4;  // spreads a transposing store over the banks
  static constexpr int count = Extent * Depth / Width / 256;
  static constexpr int run = 16 / Width;  // along k, neighbouring threads read whole sectors of a line

  static GC_INLINE int position(int n) {
    const unsigned v = n * 256 + threadIdx.x % 256;
    return Vectors == along_k ? v / run % Extent : v * Width % Extent;
  }

  static GC_INLINE int k(int n) {
    const unsigned v = n * 256 + threadIdx.x % 256;
    return Vectors == along_k ? v / (run * Extent) * 16 + v % run * Width : v * Width / Extent;
  }

  T* const memory_;
  Vector<T, Width> held_[count];
};

// A Rows x Columns tile of sums. A thread holds 4 x 4 squares of it, spread out so that a warp's
// reads of the panels are contiguous. Threads left over form further slices, which share out k.
// The operands of each k are read from the panels while those of the k before are multiplied.
template <typename T, int Rows, int Columns, int Depth, int ThreadRows, int ThreadColumns>
class Accumulators {
 public:
  static constexpr int count = ThreadRows * ThreadColumns;

  template <typename A, typename B>
  GC_INLINE void begin(const A& a, const B& b) { read(a, b, 0, 0); }

  template <typename A, typename B>
  GC_INLINE void add_all_but_last(const A& a, const B& b, int stage) {
#pragma unroll
    for (int k = 0; k < depth - 1; ++k) read(a, b, stage, k + 1), add_products(k);
  }

  template <typename A, typename B>
  GC_INLINE void add_last(const A& a, const B& b, int next_stage) { read(a, b, next_stage, 0), add_products(depth - 1); }

  // `visit(n, sum)` for each of the thread's sums.
  template <typename Visit>
  GC_INLINE void for_each(Visit visit) {
#pragma unroll
    for (int n = 0; n < count; ++n) visit(n, sums_[n / ThreadColumns][n / 4 % across][n % 4]);
  }

  // Adds the slices in order and runs the `epilogue` on each vector of the tile. The sums cross shared
  // memory a band of rows at a time, so that the epilogue's accesses are coalesced.
  template <int Width, typename Epilogue, typename Index>
  GC_INLINE void deliver(Epilogue epilogue, Index first_row, Index first_column) const {
    T* const staged = shared<T>();
#pragma unroll
    for (int y = 0; y < down; ++y) {
      __syncthreads();
#pragma unroll
      for (int n = 0; n < 4 * across; ++n) {
        const int r = n / across, x = n % across;
        store(staged + (slice() * band + row() + r) * Columns + column(x), sums_[4 * y + r][x]);
      }
      __syncthreads();
#pragma unroll 4
      for (int at = threadIdx.x * Width; at < band * Columns; at += 256 * Width) {
        const auto finish = epilogue(first_row + y * band + at / Columns, first_column + at % Columns);
        Vector<T, Width> total = load<Width>(staged + at);
#pragma unroll
        for (int other = 1; other < slices; ++other) {
          const auto part = load<Width>(staged + other * band * Columns + at);
#pragma unroll
          for (int i = 0; i < Width; ++i) total[i] = add(total[i], part[i]);
        }
        finish(total);
      }
    }
  }

 private:
  static constexpr int down = ThreadRows / 4, across = ThreadColumns / 4, band = Rows / down;
  static constexpr int threads_across = Columns / ThreadColumns;
  static constexpr int team = Rows / ThreadRows * threads_across, slices = 256 / team, depth = Depth / slices;
  static constexpr int lanes_across = Rows / ThreadRows < 8 ? 8 : 4, warps_across = threads_across / lanes_across;
  static_assert(depth % 2 == 0 && threads_across % lanes_across == 0 && Rows / ThreadRows % (32 / lanes_across) == 0);

  // Lanes lie in squares of four. Shared memory serves such a warp's vectors in half the cycles.
  static GC_INLINE int slice() { return threadIdx.x % 256 / team; }
  static GC_INLINE int row() {
    const unsigned warp = threadIdx.x % team / 32, lane = threadIdx.x % 32;
    return (warp / warps_across * (32 / lanes_across) + lane / (2 * lanes_across) * 2 + lane % 2) * 4;
  }
  static GC_INLINE int column(int x) {
    return (x * threads_across + threadIdx.x / 32 % warps_across * lanes_across + threadIdx.x / 2 % lanes_across) * 4;
  }

  template <typename A, typename B>
  GC_INLINE void read(const A& a, const B& b, int stage, int k) {
#pragma unroll
    for (int y = 0; y < down; ++y) left_[k % 2][y] = load<4>(a.at(stage, slice() * depth + k) + y * band + row());
#pragma unroll
    for (int x = 0; x < across; ++x) right_[k % 2][x] = load<4>(b.at(stage, slice() * depth + k) + column(x));
  }

  // Along one row and back along the next, so that each FMA reuses an operand of the one before.
  GC_INLINE void add_products(int k) {
#pragma unroll
    for (int n = 0; n < count; ++n) {
      const int r = n / ThreadColumns, c = r % 2 ? ThreadColumns - 1 - n % ThreadColumns : n % ThreadColumns;
      T& sum = sums_[r][c / 4][c % 4];
      sum = multiply_add(left_[k % 2][r / 4][r % 4], right_[k % 2][c / 4][c % 4], sum);
    }
  }

  Vector<T, 4> sums_[ThreadRows][across] = {}, left_[2][down], right_[2][across];
};

}  // namespace gc
