// The weights of a skinny GEMM, plain or quantized. Each kind can `copy` a tile of BlockN x BlockK to
// shared memory, and give a warp its `fragments` from there. Unless BlockK divides `K`, a step may pass the end of k.
#pragma once

#include "ampere.cuh"
#include "gemm/common.cuh"
#include "math.cuh"

namespace gc {

// 16 columns and 32 of k, as the A operands of successive MMAs. In float32, a lane's two neighbours
// along k serve as an MMA's k and k + 4.
template <typename T>
struct WeightFragments {
  uint32_t of[sizeof(T)][4];
};

// cp.async is far slower if a cache line does not go to one line of shared memory.
template <int Bytes> constexpr int whole_lines = (Bytes + 127) / 128 * 128;

// Where quantized weights meet their scales. With few rows it is cheaper to multiply integers, and to scale
// each group's sum. Cheaper still is to leave in them the bias that made them floats, and to take that from the sum.
enum class Scaling { Weights, Sums, BiasedSums };

// Deals the copies out to so many of the block's threads.
template <int Count, int Threads, typename Copy>
GC_INLINE void for_each_copy(Copy copy) {
  unrolled<(Count + Threads - 1) / Threads>([&](int round) {
    if (const unsigned n = round * Threads + threadIdx.x % Threads; Count % Threads == 0 || n < Count) copy(n);
  });
}

// Starts to copy 16 bytes, of which only `count` elements exist. The rest become zeros.
template <bool IsReadOnce, typename T>
GC_INLINE void copy_up_to(void* to, const T* source, int64_t offset, int count) {
  const int bytes = minimum<int>(maximum(count, 0), 16 / sizeof(T)) * sizeof(T);
  if constexpr (IsReadOnce) cp_async_streaming(to, source + (count > 0 ? offset : 0), bytes);
  else cp_async(to, source + (count > 0 ? offset : 0), bytes);
}

// The byte at which an element lies in a tile of rows of `Length`. An XOR swizzle of 16-byte chunks spreads
// eight rows over all the banks.
template <typename T, int Length>
GC_INLINE unsigned swizzled(unsigned row, unsigned at) {
  constexpr int width = 16 / sizeof(T), across = Length / width;
  const unsigned pattern = across >= 8 ? row % 8 : row * across / 8 % across;
  return ((row * across + at / width) ^ pattern) * 16 + at % width * sizeof(T);
}

template <typename T, Major Order, int K, int N, int BlockN, int BlockK>
struct PlainWeights {
  static constexpr int block_n = BlockN, block_k = BlockK, k_unit = K, group = BlockK, bytes = BlockN * BlockK * sizeof(T);
  static constexpr bool is_k_major = Order == Major::K;
  static constexpr int width = 16 / sizeof(T), across = (is_k_major ? BlockK : BlockN) / width;
  const T* source;
  int64_t pitch;

  template <int Threads, bool IsReadOnce>
  GC_INLINE void copy(char* tile, int first_column, int first_k, int end_k) const {
    for_each_copy<bytes / 16, Threads>([&](unsigned n) {
      const int outer = n / across, inner = n % across * width;
      const int column = first_column + (is_k_major ? outer : inner), k = first_k + (is_k_major ? inner : outer);
      const int along_k = K % BlockK ? end_k - k : width, along_n = N % BlockN ? N - column : width;
      const int count = is_k_major ? (along_n > 0 ? along_k : 0) : along_k > 0 ? along_n : 0;
      copy_up_to<IsReadOnce>(tile + offset(outer, inner), source, is_k_major ? column * pitch + k : k * pitch + column, count);
    });
  }

  template <Scaling>
  static GC_INLINE WeightFragments<T> fragments(const char* tile, int column, int first, int k) {
    const int lane = threadIdx.x % 32;
    const auto at = [&](int x, int y) { return tile + (is_k_major ? offset(column + x, first + k + y) : offset(first + k + y, column + x)); };
    WeightFragments<T> result;
    unrolled<sizeof(T)>([&](int j) {
      if constexpr (!is_half<T>) {
        unrolled<4>([&](int i) { result.of[j][i] = *reinterpret_cast<const uint32_t*>(at(lane / 4 + i % 2 * 8, 8 * j + lane % 4 * 2 + i / 2)); });
      } else if constexpr (is_k_major) {
        ldmatrix<false>(result.of[j], at(lane % 16, 16 * j + lane / 16 * 8));
      } else {
        ldmatrix<true>(result.of[j], at(lane / 8 % 2 * 8, 16 * j + lane / 16 * 8 + lane % 8));
      }
    });
    return result;
  }

 private:
  static GC_INLINE unsigned offset(unsigned outer, unsigned inner) { return swizzled<T, across * width>(outer, inner); }
};

// The packed form of graphc/ops/quantization.py, in which both fields of an MMA's register lie 16 bits apart.
template <typename T, typename Scale, int Bits, int Group, int K, int N, int BlockN, int BlockK>
struct QuantizedWeights {
  static constexpr int unit = 128 / Bits, columns = (N + 7) / 8 * 8, code_bytes = BlockN * BlockK * Bits / 8;
  static constexpr int block_n = BlockN, block_k = BlockK, k_unit = K, group = Group;
  static constexpr int scale_bytes = BlockK / Group * BlockN * 2, bytes = code_bytes + whole_lines<scale_bytes>;
  static constexpr float bias = (is_same<T, float16> ? 1024 : 128) + (1 << (Bits - 1));
  const int32_t* codes;
  const Scale* scales;

  template <int Threads, bool IsReadOnce>
  GC_INLINE void copy(char* tile, int first_column, int first_k, int end_k) const {
    for_each_copy<code_bytes / 16, Threads>([&](unsigned n) {
      const int column = first_column + n % BlockN, number = first_k / unit + n / BlockN;
      const bool is_inside = (K % BlockK == 0 || number * unit < end_k) && (columns % BlockN == 0 || column < columns);
      copy_up_to<IsReadOnce>(tile + 16 * n, codes, (int64_t(number) * columns + column) * 4, 4 * is_inside);
    });
    for_each_copy<scale_bytes / 16, Threads>([&](unsigned n) {
      const int column = first_column + 8 * n % BlockN, group = first_k / Group + 8 * n / BlockN;
      const bool is_inside = (K % BlockK == 0 || group * Group < end_k) && (columns % BlockN == 0 || column < columns);
      copy_up_to<IsReadOnce>(tile + code_bytes + 16 * n, scales, int64_t(group) * columns + column, 8 * is_inside);
    });
  }

  // The scale of the lane's first or second column.
  static GC_INLINE Scale scale(const char* tile, int column, unsigned first, unsigned k, int half) {
    return reinterpret_cast<const Scale*>(tile + code_bytes)[(first / Group + k / Group) * BlockN + column + threadIdx.x % 32 / 4 + 8 * half];
  }

  template <Scaling Where>
  static GC_INLINE WeightFragments<T> fragments(const char* tile, int column, unsigned first, unsigned k) {
    const auto* const words = reinterpret_cast<const uint32_t*>(tile) + ((first / unit + k / unit) * BlockN + column) * 4 + threadIdx.x % 32;
    WeightFragments<T> result;
    unrolled<8>([&](int n) {
      const int j = n / 2, half = n % 2;
      const uint32_t fields = words[8 * j / unit * BlockN * 4 + 32 * half] >> j % (unit / 8) * Bits;
      const Scale own = scale(tile, column, first, k, half);
      if constexpr (is_half<T>) {
        const uint32_t pair = Where == Scaling::BiasedSums ? biased(fields) : integers(fields);
        result.of[j / 2][j % 2 * 2 + half] = Where == Scaling::Weights ? multiply_pairs<T>(pair, own.bits * 0x10001u) : pair;
      } else {
        unrolled<2>([&](int i) { result.of[j][2 * i + half] = __float_as_uint(signed_field<Bits>(fields, 16 * i) * float(own)); });
      }
    });
    return result;
  }

 private:
  static constexpr uint32_t base = is_same<T, float16> ? 0x64006400 : 0x43004300;  // 1024 or 128, whose last place is 1
  static constexpr uint32_t signs = 0x10001u << (Bits - 1), lows = signs - 0x10001u;

  // The two fields plus `bias`, as 16-bit floats: each becomes the last bits of a mantissa.
  static GC_INLINE uint32_t biased(uint32_t fields) { return mask_and_flip(fields, lows | signs, base | signs); }

  static GC_INLINE uint32_t integers(uint32_t fields) {
    if constexpr (Bits == 8 && is_same<T, bfloat16>) {  // whose mantissa has no room for the sign
      return subtract_pairs<T>(mask_and_flip(fields, lows, base), mask_and_flip(fields, signs, base));
    } else {
      return subtract_pairs<T>(biased(fields), base | signs);
    }
  }
};

}  // namespace gc
