// A matrix product by mma.sync, for blocks of eight warps.
#pragma once

#include "ampere.cuh"
#include "gemm/common.cuh"
#include "tf32.cuh"

namespace gc {

// Extent x 128 bytes of an operand in shared memory, with its lines running as in global memory.
template <typename T, int Extent, Direction Lines>
struct LinePanel {
  static constexpr int depth = 128 / sizeof(T), vector = 16 / sizeof(T);
  static constexpr int lines = Lines == along_k ? Extent : depth, length = Extent * depth / lines;
  // The padding sends the rows of a fragment to different banks.
  static constexpr int pitch = length + (is_half<T> || (sizeof(T) == 4 && Lines == across_k) ? 8 : 4);
  static constexpr int size = lines * pitch, vectors = lines * length / vector;

  T* memory;

  // From a matrix of Whole x K. What lies outside it becomes zero.
  template <int Whole, int K, int64_t Pitch, typename Index>
  GC_INLINE void load(const T* matrix, Index first, Index first_k) const {
    constexpr int all_lines = Lines == along_k ? Whole : K, whole_length = Lines == along_k ? K : Whole;
    fill<whole_length % vector != 0>([&](int line, int at) {
      const Index from_line = line + (Lines == along_k ? first : first_k);
      const Index from_at = at + (Lines == along_k ? first_k : first);
      const int count = from_line < all_lines ? minimum<Index>(whole_length - from_at, vector) : 0;
      return Bytes{count > 0 ? matrix + from_line * Index(Pitch) + from_at : matrix, maximum(count, 0) * int(sizeof(T))};
    });
  }

  // `find(position, k)` gives the `Source` of each vector.
  template <typename Find, typename Index>
  GC_INLINE void gather(Find find, Index first, Index first_k) const {
    fill<false>([&](int line, int at) {
      const Source from = Lines == along_k ? find(first + line, first_k + at) : find(first + at, first_k + line);
      return Bytes{from.address, 16 * from.is_inside};
    });
  }

  // 16 positions from `first`, and 8 words from `k`, as mma takes its first operand.
  GC_INLINE void read(Word<T> (&words)[4], int first, int k) const {
    const int lane = threadIdx.x % 32;
    if constexpr (sizeof(T) < 8 && Lines == along_k) {
      load_matrices<false>(words, memory + (first + lane % 16) * pitch + k + lane / 16 * vector);
    } else if constexpr (is_half<T>) {
      load_matrices<true>(words, memory + (k + lane / 16 * 8 + lane % 8) * pitch + first + lane / 8 % 2 * 8);
    } else {
#pragma unroll
      for (int n = 0; n < 4; ++n) {
        const int position = first + lane / 4 + n % 2 * 8, own_k = k + lane % 4 + n / 2 * 4;
        const int at = Lines == along_k ? position * pitch + own_k : own_k * pitch + position;
        words[n] = reinterpret_cast<const Word<T>*>(memory)[at];
      }
    }
  }

 private:
  struct Bytes {
    const void* from;
    int count;  // zeros make up the rest of 16
  };

  // `visit(n, line, at)` for each of this thread's vectors.
  template <typename Visit>
  static GC_INLINE void for_each_vector(Visit visit) {
#pragma unroll
    for (int n = 0; n < vectors; n += 256) {
      const int line = (n + threadIdx.x) / (length / vector), at = threadIdx.x % (length / vector) * vector;
      if (vectors % 256 == 0 || line < lines) visit(n / 256, line, at);
    }
  }

  // `locate(line, at)` gives the `Bytes` of each vector. Unless `IsRagged`, those are all or none.
  template <bool IsRagged, typename Locate>
  GC_INLINE void fill(Locate locate) const {
#ifdef GC_LACKS_ASYNC_COPIES
    // Through registers, with all the loads under way before the first store.
    Vector<uint32_t, 4> held[(vectors + 255) / 256];
    for_each_vector([&](int n, int line, int at) {
      const Bytes bytes = locate(line, at);
      held[n] = load_if<4>(bytes.count > 0, static_cast<const uint32_t*>(bytes.from));
#pragma unroll
      for (int i = 0; IsRagged && i < 4; ++i) held[n][i] &= bytes.count >= 4 * i + 4 ? ~0u : bytes.count > 4 * i ? 0xffff : 0;
    });
    for_each_vector([&](int n, int line, int at) { store(reinterpret_cast<uint32_t*>(memory + line * pitch + at), held[n]); });
#else
    for_each_vector([&](int, int line, int at) {
      const Bytes bytes = locate(line, at);
      copy_async(memory + line * pitch + at, bytes.from, bytes.count);
    });
#endif
  }
};

// With two planes, the operands are the high and low parts of tf32.cuh.
template <typename T, int Rows, int Columns, int WarpsDown, Direction LinesOfA, Direction LinesOfB,
          int Planes, int Stages>
class WarpProduct {
  using A = LinePanel<T, Rows, LinesOfA>;
  using B = LinePanel<T, Columns, LinesOfB>;
  static constexpr int warp_rows = Rows / WarpsDown, warp_columns = Columns * WarpsDown / 8;
  using Sums = Wide<T>[warp_rows / 16][warp_columns / 2];

 public:
  static GC_INLINE A a(int stage, int plane) {
    return {shared<T>() + (stage * Planes + plane) * (A::size + B::size)};
  }
  static GC_INLINE B b(int stage, int plane) { return {a(stage, plane).memory + A::size}; }

  // `load(stage, step)` starts the copies for a step. They run Stages - 1 steps ahead.
  template <typename Load>
  GC_INLINE void multiply(int steps, Load load) {
    const auto start = [&](int step) {
      if (step < steps) load(step % Stages, step);
      commit_copies();
    };
#pragma unroll 1
    for (int step = 0; step < Stages - 1; ++step) start(step);
    [[maybe_unused]] Sums corrections = {};
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      wait_for_copies<Stages - 2>();
      __syncthreads();
      // Two warps share a tensor core. They start their copies half a step apart, so it is never idle.
      const auto before_half = [&](int half) {
        if (half == warp() / 4) start(step + Stages - 1);
      };
      if constexpr (Planes == 1) {
        add_step(step % Stages, sums_, corrections, before_half);
      } else {
        Sums highs = {};
        add_step(step % Stages, highs, corrections, before_half);
        for_each([&](int y, int n) { sums_[y][n] += highs[y][n]; });
      }
    }
    if constexpr (Planes == 2) {
      for_each([&](int y, int n) { sums_[y][n] = corrected(sums_[y][n], corrections[y][n]); });
    }
  }

  template <typename Result, int Width, int Overlap, typename Epilogue, typename Index>
  GC_INLINE void deliver(Epilogue epilogue, Index first_row, Index first_column) const {
    __syncthreads();  // the strips take the place of the stages
#pragma unroll
    for (int y = 0; y < warp_rows / 16; ++y) {
      deliver_strip<Result, Width, warp_columns, Overlap>(sums_[y], shared<char>() + warp() * strip_bytes, epilogue,
                                                          first_row + row() + 16 * y, first_column + column());
    }
  }

 private:
  static GC_INLINE int warp() { return threadIdx.x / 32; }
  static GC_INLINE int row() { return warp() % WarpsDown * warp_rows; }
  static GC_INLINE int column() { return warp() / WarpsDown * warp_columns; }

  template <typename Visit>
  static GC_INLINE void for_each(Visit visit) {
#pragma unroll
    for (int n = 0; n < warp_rows * warp_columns / 32; ++n) visit(n / (warp_columns / 2), n % (warp_columns / 2));
  }

  template <typename Panel>
  static GC_INLINE void read(Word<T> (&words)[4], Panel panel, int first, int k) {
    panel.read(words, first, k);
    if constexpr (is_same<T, float> && Planes == 1) {  // mma itself would truncate
#pragma unroll
      for (uint32_t& word : words) word = round_to_tf32(word);
    }
  }

  template <typename BeforeHalf>
  static GC_INLINE void add_step(int stage, Sums& sums, Sums& corrections, BeforeHalf before_half) {
#pragma unroll
    for (int k = 0; k < A::depth; k += is_half<T> ? 16 : 8) {
      if (k % (A::depth / 2) == 0) before_half(k > 0);
      Word<T> left[Planes][4], right[warp_columns / 16][Planes][4];
#pragma unroll
      for (int n = 0; n < warp_columns / 16 * Planes; ++n) {
        read(right[n / Planes][n % Planes], b(stage, n % Planes), column() + n / Planes * 16, k);
      }
#pragma unroll
      for (int y = 0; y < warp_rows / 16; ++y) {
#pragma unroll
        for (int plane = 0; plane < Planes; ++plane) read(left[plane], a(stage, plane), row() + 16 * y, k);
#pragma unroll
        for (int x = 0; x < warp_columns / 16; ++x) {
          mma_square<T>(sums[y] + 8 * x, left[0], right[x][0]);
          if constexpr (Planes == 2) {
            mma_square<T>(corrections[y] + 8 * x, left[0], right[x][1]);
            mma_square<T>(corrections[y] + 8 * x, left[1], right[x][0]);
          }
        }
      }
    }
  }

  Sums sums_ = {};
};

}  // namespace gc
