// Products whose operands go from memory straight into the registers that tensor cores read.
//
// Nothing is staged or prepared, so a small product starts at once, any view can be an operand, and
// a loop can keep its weights in those registers. Eight warps share a tile. If it has fewer than
// eight warp-sized parts, they divide k among them too, and the slices are added in order.
#pragma once

#include "ampere.cuh"
#include "gemm/common.cuh"
#include "tf32.cuh"

namespace gc {

// A thread's share of one step, which is 16 deep: four of k, on each of some adjacent rows of a or
// columns of b. Both sides permute k alike, so a thread's elements can be neighbours in memory.
template <typename T, int Lines>
struct Fragment {
  static constexpr int words = sizeof(T);  // that four elements take
  uint32_t of[Lines][words];
};

// `load(line, k)` gives a vector of the operand, with zeros outside it.
template <typename T, int Lines, int Width, Direction Vectors, typename Load, typename Index>
struct Operand {
  Load load;
  Index first;  // line of the warp

  GC_INLINE Fragment<T, Lines> patch(Index first_k) const {
    constexpr bool is_along = Vectors == along_k;
    const Index line = first + Index(threadIdx.x % 32 / 4 * Lines), k = first_k + Index(threadIdx.x % 4 * 4);
    float values[Lines][4];
#pragma unroll
    for (int n = 0; n < 4 * Lines; n += Width) {
      const int x = is_along ? n / 4 : n % Lines, y = is_along ? n % 4 : n / Lines;
      const auto vector = load(line + x, k + y);
#pragma unroll
      for (int i = 0; i < Width; ++i) values[x + i * !is_along][y + i * is_along] = vector[i];
    }
    Fragment<T, Lines> packed;
#pragma unroll
    for (int n = 0; n < Lines * packed.words; ++n) {
      const int x = n / packed.words, word = n % packed.words;
      if constexpr (is_half<T>) packed.of[x][word] = T::pack(values[x][2 * word], values[x][2 * word + 1]);
      else packed.of[x][word] = __float_as_uint(values[x][word]);
    }
    return packed;
  }

  GC_INLINE float element(int line, Index k) const {
    const int place = (Vectors == along_k ? k : line) % Width;
    const auto vector = Vectors == along_k ? load(first + line, k - place) : load(first + line - place, k);
    float found = vector[0];
#pragma unroll
    for (int i = 1; i < Width; ++i) found = i == place ? vector[i] : found;
    return found;
  }
};

template <typename T, int Rows, int Columns, int WarpRows, int WarpColumns>
class DirectProduct {
  static constexpr int down = Rows / WarpRows, across = Columns / WarpColumns, slices = 8 / (down * across);
  static constexpr int a_lines = WarpRows / 8, b_lines = WarpColumns / 8;
  static constexpr int pitch = Columns + 4, stride = 16 * slices;

 public:
  using A = Fragment<T, a_lines>;
  using B = Fragment<T, b_lines>;

  template <int Width, Direction Vectors, typename Load, typename Index>
  static GC_INLINE auto a(Load load, Index first_row) {
    return Operand<T, a_lines, Width, Vectors, Load, Index>{load, first_row + warp_row()};
  }

  template <int Width, Direction Vectors, typename Load, typename Index>
  static GC_INLINE auto b(Load load, Index first_column) {
    return Operand<T, b_lines, Width, Vectors, Load, Index>{load, first_column + warp_column()};
  }

  // All that this warp needs of an operand.
  template <typename Side, typename Patches, int Steps>
  static GC_INLINE void fetch(const Side& side, Patches (&patches)[Steps]) {
#pragma unroll
    for (int step = 0; step < Steps; ++step) patches[step] = side.patch(step * stride + 16 * slice());
  }

  // Leaves the tile of a b in shared memory, as the product with this `number`.
  template <typename Left, typename Right, int Steps>
  static GC_INLINE void multiply(int number, const Left& a, const Right& b, int end,
                                 const A (&of_a)[Steps], const B (&of_b)[Steps]) {
    DirectProduct product;
#pragma unroll
    for (int step = 0; step < Steps; ++step) product.add(of_a[step], of_b[step]);
    product.deposit(number, a, b, 0, end);
  }

  // The same for a long k: each step's operands travel while the step before is multiplied.
  template <typename Left, typename Right, typename Index>
  static GC_INLINE void multiply(int number, const Left& a, const Right& b, Index first, Index end) {
    DirectProduct product;
    A next_a = a.patch(first + 16 * slice());
    B next_b = b.patch(first + 16 * slice());
#pragma unroll 1
    for (Index k = first + 16 * slice(); k < end; k += stride) {
      const A of_a = next_a;
      const B of_b = next_b;
      next_a = a.patch(k + stride), next_b = b.patch(k + stride);
      product.add(of_a, of_b);
    }
    product.deposit(number, a, b, first, end);
  }

  // Starts the `epilogue` on this thread's vector of a `round` of the tile. What it returns finishes
  // that vector, with the sums of each product.
  template <int Width, int... Numbers, typename Epilogue, typename Index>
  static GC_INLINE auto visit(Epilogue epilogue, Index first_row, Index first_column, unsigned round = 0) {
    const unsigned n = (round * 256 + threadIdx.x) * Width, row = n / Columns % Rows, column = n % Columns;
    const auto finish = epilogue(first_row + Index(row), first_column + Index(column));
    return [=] {
      if (Rows * Columns >= 256 * Width || n < Rows * Columns) finish(total<Width>(Numbers, row, column)...);
    };
  }

  template <typename Finish>
  static GC_INLINE void deliver(Finish finish) {
    __syncthreads();
    finish();
    __syncthreads();  // the next tile uses the same memory
  }

 private:
  float sums_[a_lines / 2][b_lines][4] = {}, corrections_[a_lines / 2][b_lines][4] = {};

  static GC_INLINE int slice() { return threadIdx.x / 32 / (down * across); }
  static GC_INLINE int warp_row() { return threadIdx.x / 32 / across % down * WarpRows; }
  static GC_INLINE int warp_column() { return threadIdx.x / 32 % across * WarpColumns; }

  static GC_INLINE float* at(int number, int slice, int row, int column) {
    return shared<float>() + ((number * slices + slice) * Rows + row) * pitch + column;
  }

  template <int Width>
  static GC_INLINE Vector<float, Width> total(int number, int row, int column) {
    auto sums = load<Width>(at(number, 0, row, column));
#pragma unroll
    for (int slice = 1; slice < slices; ++slice) {
      const auto more = load<Width>(at(number, slice, row, column));
#pragma unroll
      for (int i = 0; i < Width; ++i) sums[i] += more[i];
    }
    return sums;
  }

  // The parts of tf32.cuh, in four instructions. They are wrong only where a sum ends up not finite.
  template <int Lines>
  static GC_INLINE void split(const Fragment<T, Lines>& x, Fragment<T, Lines>& high, Fragment<T, Lines>& low) {
#pragma unroll
    for (int n = 0; n < 4 * Lines; ++n) {
      const uint32_t bits = x.of[n / 4][n % 4], rounded = (bits + 0x1000) & 0xffffe000;
      high.of[n / 4][n % 4] = rounded;
      low.of[n / 4][n % 4] = __float_as_uint((__uint_as_float(bits) - __uint_as_float(rounded)) * low_scale);
    }
  }

  static GC_INLINE void accumulate(float (&sums)[a_lines / 2][b_lines][4], const A& a, const B& b) {
#pragma unroll
    for (int word = 0; word < A::words; word += 2) {
#pragma unroll
      for (int n = 0; n < a_lines / 2 * b_lines; ++n) {
        const int y = n / b_lines, x = n % b_lines;
        const auto &upper = a.of[2 * y], &lower = a.of[2 * y + 1];
        const uint32_t left[4] = {upper[word], lower[word], upper[word + 1], lower[word + 1]};
        mma<T>(sums[y][x], left, b.of[x][word], b.of[x][word + 1]);
      }
    }
  }

  GC_INLINE void add(const A& a, const B& b) {
    if constexpr (is_half<T>) {
      accumulate(sums_, a, b);
    } else {
      A a_high, a_low;
      B b_high, b_low;
      split(a, a_high, a_low), split(b, b_high, b_low);
      float highs[a_lines / 2][b_lines][4] = {};
      accumulate(highs, a_high, b_high);
      accumulate(corrections_, a_high, b_low);
      accumulate(corrections_, a_low, b_high);
#pragma unroll
      for (int n = 0; n < a_lines * b_lines * 2; ++n) {
        sums_[n / 4 / b_lines][n / 4 % b_lines][n % 4] += highs[n / 4 / b_lines][n / 4 % b_lines][n % 4];
      }
    }
  }

  template <typename Left, typename Right, typename Index>
  GC_INLINE void deposit(int number, const Left& a, const Right& b, Index first, Index end) const {
    const int row = threadIdx.x % 32 / 4 * a_lines, column = threadIdx.x % 4 * 2 * b_lines;
    float* const own = at(number, slice(), warp_row() + row, warp_column() + column);
    bool is_finite = true;
#pragma unroll
    for (int y = 0; y < a_lines; ++y) {
      Vector<float, 2 * b_lines> line;
#pragma unroll
      for (int x = 0; x < 2 * b_lines; ++x) {
        const int word = y % 2 * 2 + x / b_lines;
        line[x] = sums_[y / 2][x % b_lines][word];
        if constexpr (!is_half<T>) {
          line[x] = multiply_add(corrections_[y / 2][x % b_lines][word], 1 / low_scale, line[x]);
          is_finite &= isfinite(line[x]);
        }
      }
      store(own + y * pitch, line);
    }
    if (is_finite) return;
    // Plain arithmetic knows which infinity or NaN is the right one, if any is.
#pragma unroll 1
    for (int n = 0; n < a_lines * 2 * b_lines; ++n) {
      const int y = n / (2 * b_lines), x = n % (2 * b_lines);
      if (isfinite(own[y * pitch + x])) continue;
      float sum = 0;
#pragma unroll 1
      for (Index k = first + 16 * slice(); k < end && sum == sum; k += k % 16 < 15 ? 1 : stride - 15) {
        sum = multiply_add(a.element(row + y, k), b.element(column + x, k), sum);
      }
      own[y * pitch + x] = sum;
    }
  }
};

}  // namespace gc
