// The pieces of a register-tiled matrix product, for blocks of 256 threads.
#pragma once

#include "math.cuh"
#include "product.cuh"

namespace gc {

// Extent x Depth elements of an operand, on their way through registers to shared memory. There
// they lie with k outermost, whichever way the operand's vectors run.
template <typename T, int Extent, int Depth, int Width, Direction Vectors>
class Panel {
 public:
  static constexpr int depth = Depth;

  GC_INLINE explicit Panel(T* memory) : memory_(memory) {}
  GC_INLINE T* end() const { return memory_ + 2 * Depth * pitch; }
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
  // Along k, neighbouring threads read 16 elements of a line: whole sectors, and few bank conflicts.
  static constexpr int run = 16 / Width;

  static GC_INLINE int position(int n) {
    const unsigned v = n * 256 + threadIdx.x;
    return Vectors == along_k ? v / run % Extent : v * Width % Extent;
  }

  static GC_INLINE int k(int n) {
    const unsigned v = n * 256 + threadIdx.x;
    return Vectors == along_k ? v / (run * Extent) * 16 + v % run * Width : v * Width / Extent;
  }

  T* const memory_;
  Vector<T, Width> held_[count];
};

// A Rows x Columns tile of sums. A thread holds 4 x 4 squares of it, spread out so that a warp's
// reads of the panels are contiguous. Threads left over form further slices, which share out k.
template <typename T, int Rows, int Columns, int ThreadRows, int ThreadColumns>
class Accumulators {
 public:
  template <typename A, typename B>
  GC_INLINE void add_product(const A& a, const B& b, int stage) {
    constexpr int depth = A::depth / slices;
#pragma unroll
    for (int step = 0; step < depth; ++step) {
      const int k = slice() * depth + step;
      Vector<T, 4> left[down], right[across];
#pragma unroll
      for (int y = 0; y < down; ++y) left[y] = load<4>(a.at(stage, k) + y * band + row());
#pragma unroll
      for (int x = 0; x < across; ++x) right[x] = load<4>(b.at(stage, k) + column(x));
#pragma unroll
      for (int r = 0; r < ThreadRows; ++r) {
#pragma unroll
        for (int c = 0; c < ThreadColumns; ++c) {
          T& sum = sums_[r][c / 4][c % 4];
          sum = multiply_add(left[r / 4][r % 4], right[c / 4][c % 4], sum);
        }
      }
    }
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
  static constexpr int team = Rows / ThreadRows * threads_across, slices = 256 / team;

  static GC_INLINE int slice() { return threadIdx.x / team; }
  static GC_INLINE int row() { return threadIdx.x % team / threads_across * 4; }
  static GC_INLINE int column(int x) { return (x * threads_across + threadIdx.x % threads_across) * 4; }

  Vector<T, 4> sums_[ThreadRows][across] = {};
};

}  // namespace gc
