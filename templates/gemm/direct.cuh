// GEMMs whose operands go from global memory straight into the fragments that mma.sync reads.
//
// Nothing is staged or prepared, so a small GEMM starts at once, any view can be an operand, and a
// loop can keep its weights in those registers. Eight warps share a tile. If it has fewer than eight
// warp tiles, it is sliced-K: the warps divide k among them too, and the slices are added in order.
#pragma once

#include "ampere.cuh"
#include "gemm/sliced_sums.cuh"
#include "tf32.cuh"

namespace gc {

// A thread's share of one step: 16 bytes of k, on each of `Count` adjacent rows of A or columns of B.
// Both operands permute k alike, so that a thread's elements can be one vector in memory.
template <typename T, int Count>
struct Fragment {
  static constexpr int length = 16 / sizeof(T), warp_k = 4 * length;  // four lanes share a row
  Vector<uint32_t, 4> of[Count];
};

// Eight 16-bit floats, packed as an MMA takes them.
using Pairs = Vector<uint32_t, 4>;

template <typename T>
GC_INLINE Pairs load_pairs(bool is_inside, const T* from) { return load_if<4>(is_inside, reinterpret_cast<const uint32_t*>(from)); }

// A warp's view of A or B. `load(mn, k)` gives a vector of floats or `Pairs`, with zeros outside the operand.
template <typename T, int Count, int Width, Major Order, typename Load, typename Index>
struct DirectOperand {
  Load load;
  Index first;  // the warp's first row of A, or column of B

  GC_INLINE Fragment<T, Count> fragment(Index first_k) const {
    constexpr bool is_k_major = Order == Major::K;
    constexpr int length = Fragment<T, Count>::length;
    const Index mn = first + Index(threadIdx.x % 32 / 4 * Count), k = first_k + Index(threadIdx.x % 4 * length);
    Fragment<T, Count> packed;
    if constexpr (is_same<decltype(load(mn, k)), Pairs>) {
#pragma unroll
      for (int x = 0; x < Count; ++x) packed.of[x] = load(mn + x, k);
    } else {
      float values[Count][length];
#pragma unroll
      for (int n = 0; n < length * Count; n += Width) {
        const int x = is_k_major ? n / length : n % Count, y = is_k_major ? n % length : n / Count;
        const auto vector = load(mn + x, k + y);
#pragma unroll
        for (int i = 0; i < Width; ++i) values[x + i * !is_k_major][y + i * is_k_major] = vector[i];
      }
#pragma unroll
      for (int n = 0; n < 4 * Count; ++n) {
        const int x = n / 4, word = n % 4;
        if constexpr (is_half<T>) packed.of[x][word] = T::pack(values[x][2 * word], values[x][2 * word + 1]);
        else packed.of[x][word] = __float_as_uint(values[x][word]);
      }
    }
    return packed;
  }

  GC_INLINE float element(int mn, Index k) const {
    const int offset = (Order == Major::K ? k : mn) % Width;
    const auto vector = Order == Major::K ? load(first + mn, k - offset) : load(first + mn - offset, k);
    float found = vector[0];
#pragma unroll
    for (int i = 1; i < Width; ++i) found = i == offset ? vector[i] : found;
    return found;
  }
};

template <typename T, int BlockM, int BlockN, int WarpM, int WarpN>
class DirectGemm : public SlicedSums<BlockM, BlockN, 8 * WarpM * WarpN / (BlockM * BlockN)> {
  static constexpr int warps_m = BlockM / WarpM, warps_n = BlockN / WarpN, k_slices = 8 / (warps_m * warps_n);
  static constexpr int a_rows = WarpM / 8, b_columns = WarpN / 8;
  static constexpr int warp_k = Fragment<T, 1>::warp_k, block_k = warp_k * k_slices;

 public:
  static constexpr int shared_bytes = DirectGemm::sums_bytes;
  using A = Fragment<T, a_rows>;
  using B = Fragment<T, b_columns>;

  template <int Width, Major Order, typename Load, typename Index>
  static GC_INLINE auto a(Load load, Index first_row) {
    return DirectOperand<T, a_rows, Width, Order, Load, Index>{load, first_row + warp_row()};
  }

  template <int Width, Major Order, typename Load, typename Index>
  static GC_INLINE auto b(Load load, Index first_column) {
    return DirectOperand<T, b_columns, Width, Order, Load, Index>{load, first_column + warp_column()};
  }

  // Loads all the fragments that this warp needs of an operand.
  template <typename Operand, typename Fragments, int Steps>
  static GC_INLINE void load_fragments(const Operand& operand, Fragments (&fragments)[Steps]) {
#pragma unroll
    for (int step = 0; step < Steps; ++step) fragments[step] = operand.fragment(step * block_k + warp_k * slice());
  }

  // Multiplies fragments that are loaded already, and leaves the tile in shared memory as GEMM `number`.
  template <typename OperandA, typename OperandB, int Steps>
  static GC_INLINE void mainloop(int number, const OperandA& a, const OperandB& b, int end,
                                 const A (&a_fragments)[Steps], const B (&b_fragments)[Steps]) {
    DirectGemm gemm;
#pragma unroll
    for (int step = 0; step < Steps; ++step) gemm.mma_step(a_fragments[step], b_fragments[step]);
    gemm.store_slice(number, a, b, 0, end);
  }

  // The mainloop for a long k: each step's fragments travel while the step before is multiplied.
  template <typename OperandA, typename OperandB, typename Index>
  static GC_INLINE void mainloop(int number, const OperandA& a, const OperandB& b, Index first, Index end) {
    DirectGemm gemm;
    A next_a = a.fragment(first + warp_k * slice());
    B next_b = b.fragment(first + warp_k * slice());
#pragma unroll 1
    for (Index k = first + warp_k * slice(); k < end; k += block_k) {
      const A this_a = next_a;
      const B this_b = next_b;
      next_a = a.fragment(k + block_k), next_b = b.fragment(k + block_k);
      gemm.mma_step(this_a, this_b);
    }
    gemm.store_slice(number, a, b, first, end);
  }

 private:
  float acc_[a_rows / 2][b_columns][4] = {}, corrections_[a_rows / 2][b_columns][4] = {};

  static GC_INLINE int slice() { return threadIdx.x / 32 / (warps_m * warps_n); }
  static GC_INLINE int warp_row() { return threadIdx.x / 32 / warps_n % warps_m * WarpM; }
  static GC_INLINE int warp_column() { return threadIdx.x / 32 % warps_n * WarpN; }

  // The parts of 3xTF32 (tf32.cuh), in four instructions. They are wrong only where a sum ends up not finite.
  template <int Count>
  static GC_INLINE void split_tf32(const Fragment<T, Count>& x, Fragment<T, Count>& high, Fragment<T, Count>& low) {
#pragma unroll
    for (int n = 0; n < 4 * Count; ++n) {
      const uint32_t bits = x.of[n / 4][n % 4], rounded = (bits + 0x1000) & 0xffffe000;
      high.of[n / 4][n % 4] = rounded;
      low.of[n / 4][n % 4] = __float_as_uint((__uint_as_float(bits) - __uint_as_float(rounded)) * low_scale);
    }
  }

  static GC_INLINE void accumulate(float (&acc)[a_rows / 2][b_columns][4], const A& a, const B& b) {
#pragma unroll
    for (int word = 0; word < 4; word += 2) {
#pragma unroll
      for (int n = 0; n < a_rows / 2 * b_columns; ++n) {
        const int y = n / b_columns, x = n % b_columns;
        const auto &upper = a.of[2 * y], &lower = a.of[2 * y + 1];
        const uint32_t a_words[4] = {upper[word], lower[word], upper[word + 1], lower[word + 1]};
        mma_sync<T>(acc[y][x], a_words, b.of[x][word], b.of[x][word + 1]);
      }
    }
  }

  GC_INLINE void mma_step(const A& a, const B& b) {
    if constexpr (is_half<T>) {
      accumulate(acc_, a, b);
    } else {
      A a_high, a_low;
      B b_high, b_low;
      split_tf32(a, a_high, a_low), split_tf32(b, b_high, b_low);
      float highs[a_rows / 2][b_columns][4] = {};
      accumulate(highs, a_high, b_high);
      accumulate(corrections_, a_high, b_low);
      accumulate(corrections_, a_low, b_high);
#pragma unroll
      for (int n = 0; n < a_rows * b_columns * 2; ++n) {
        acc_[n / 4 / b_columns][n / 4 % b_columns][n % 4] += highs[n / 4 / b_columns][n / 4 % b_columns][n % 4];
      }
    }
  }

  template <typename OperandA, typename OperandB, typename Index>
  GC_INLINE void store_slice(int number, const OperandA& a, const OperandB& b, Index first, Index end) const {
    const int row = threadIdx.x % 32 / 4 * a_rows, column = threadIdx.x % 4 * 2 * b_columns;
    const auto own = [&](int y, int x) { return DirectGemm::sum_at(number, slice(), warp_row() + row + y, warp_column() + column + x); };
    bool is_finite = true;
#pragma unroll
    for (int y = 0; y < a_rows; ++y) {
      Vector<float, 2 * b_columns> values;
#pragma unroll
      for (int x = 0; x < 2 * b_columns; ++x) {
        const int word = y % 2 * 2 + x / b_columns;
        values[x] = acc_[y / 2][x % b_columns][word];
        if constexpr (!is_half<T>) {
          values[x] = multiply_add(corrections_[y / 2][x % b_columns][word], 1 / low_scale, values[x]);
          is_finite &= isfinite(values[x]);
        }
      }
      store(own(y, 0), values);
    }
    if constexpr (!is_half<T>) {
      if (!is_finite) recompute_slice(own, a, b, row, column, first, end);
    }
  }

  // Plain arithmetic knows which infinity or NaN is the right one, if any is.
  template <typename Own, typename OperandA, typename OperandB, typename Index>
  static GC_INLINE void recompute_slice(Own own, const OperandA& a, const OperandB& b, int row, int column, Index first, Index end) {
#pragma unroll 1
    for (int n = 0; n < a_rows * 2 * b_columns; ++n) {
      const int y = n / (2 * b_columns), x = n % (2 * b_columns);
      if (isfinite(*own(y, x))) continue;
      float sum = 0;
#pragma unroll 1
      for (Index k = first + warp_k * slice(); k < end && sum == sum; k += (k + 1) % warp_k ? 1 : block_k - warp_k + 1) {
        sum = multiply_add(a.element(row + y, k), b.element(column + x, k), sum);
      }
      *own(y, x) = sum;
    }
  }
};

}  // namespace gc
