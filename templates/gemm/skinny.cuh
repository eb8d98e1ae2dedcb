// A GEMM of a few rows, which takes as long as its weights B take to read. So it is built to keep them
// coming: B streams through a pipeline in shared memory, whose first stages fill while the kernel before
// still runs. The product is computed transposed, since an MMA has 16 rows and only 8 columns.
//
// If the tile has too few columns for eight warps, it is sliced-K, and the slices are added in order.
#pragma once

#include "gemm/weights.cuh"
#include "tf32.cuh"
#include "thread_group.cuh"

namespace gc {

// The block has `BlockM` of the M rows of A, and `Products` matrices B. It takes `Steps` along k.
// With `HoldsA`, all of A is computed into shared memory at the start. Otherwise each stage has a part of it.
template <typename T, typename B, int Products, int M, int BlockM, int KSlices, int Steps, int Stages, bool HoldsA, Scaling Where>
class SkinnyGemm {
  static constexpr int rows = M < BlockM ? M : BlockM;
  static constexpr int block_n = B::block_n, block_k = B::block_k, run = block_k / KSlices, row_tiles = BlockM / 8;
  static constexpr int slabs = Products * block_n / 16, warp_slabs = slabs * KSlices > 8 ? slabs * KSlices / 8 : 1;
  static constexpr int warps_n = slabs / warp_slabs, sums_pitch = block_n + 4;
  static constexpr int copiers = warps_n * KSlices > 4 ? 256 : 128;  // a few working warps are spared the copies
  static constexpr int a_pitch = HoldsA ? Steps * block_k + 16 / sizeof(T) : block_k, a_bytes = whole_lines<rows * a_pitch * sizeof(T)>;
  static constexpr int chunk = B::group < run ? B::group : run, even_rows = rows + rows % 2;  // a chunk of k has one scale
  static constexpr int header_bytes = 512, biases_offset = header_bytes + HoldsA * a_bytes;
  static constexpr int stages_offset = biases_offset + (Where == Scaling::BiasedSums) * whole_lines<Steps * block_k / chunk * even_rows * 4>;
  static constexpr int stage_bytes = Products * B::bytes + !HoldsA * a_bytes;
  static constexpr int pipeline_bytes = stages_offset + Stages * stage_bytes, sums_bytes = Products * KSlices * rows * sums_pitch * 4;

 public:
  static constexpr int shared_bytes = pipeline_bytes > sums_bytes ? pipeline_bytes : sums_bytes;
  B weights[Products];
  int first_column, first_k, end_k;

  GC_INLINE void fill_pipeline() const {
#pragma unroll 1
    for (int step = 0; step < Stages && is_copier(); ++step) copy_weights(step, step), cp_async_commit();
  }

  // Reduces each row's terms, in the order of kernels/reduce/ordered.py, to statistic `Number`.
  template <int Number, int K, int Lanes, typename Terms, typename Combine>
  static GC_INLINE const float* reduce_rows(Terms terms, float identity, Combine combine) {
    using Group = ThreadGroup<Lanes, 1>;
    constexpr int groups = 256 / Lanes, rounds = (rows + groups - 1) / groups, steps = (K + 8 * Lanes - 1) / (8 * Lanes);
    auto totals = Vector<float, 8>::of(identity);
    unrolled<rounds * steps>([&](int n) {
      const int row = n / steps * groups + Group::index(), k = (n % steps * Lanes + Group::lane()) * 8;
      const auto vector = terms(minimum(row, rows - 1), minimum(k, K - 8));
      unrolled<8>([&](int i) { totals[n / steps] = k < K ? combine(totals[n / steps], vector[i]) : totals[n / steps]; });
    });
    Vector<float, (rounds > 4 ? 8 : rounds > 2 ? 4 : rounds)> own;
    unrolled<sizeof own / 4>([&](int n) { own[n] = totals[n]; });
    Group::all_reduce(own, combine);
    float* const statistic = shared<float>() + 64 + 8 * Number;
    unrolled<rounds>([&](int n) {
      if (const int row = n * groups + Group::index(); Group::lane() == 0 && row < rows) statistic[row] = own[n];
    });
    __syncthreads();
    return statistic;
  }

  // The mainloop with `HoldsA`. `load(row, k)` gives a vector of A.
  template <typename Load>
  GC_INLINE void multiply(Load load, int first_row) const {
    constexpr int width = sizeof(load(0, 0)) / sizeof(float), across = Steps * block_k / width;
    T* const a = reinterpret_cast<T*>(shared<char>() + header_bytes);
#pragma unroll 8
    for (int first = 0; first < rows * across; first += 256) {
      const int n = first + threadIdx.x, row = n / across, k = n % across * width;
      const bool is_own = rows * across % 256 == 0 || n < rows * across, is_inside = first_k + k < end_k;
      auto vector = load(minimum(first_row + row, M - 1), is_inside ? first_k + k : 0);
      unrolled<width>([&](int i) { vector[i] = is_inside ? vector[i] : 0; });
      if (is_own) store(a + row * a_pitch + k, vector);
      if constexpr (Where == Scaling::BiasedSums) {
        float sum = 0;
        unrolled<width>([&](int i) { sum += cast<T>(vector[i]); });
        ThreadGroup<chunk / width, 1>::all_reduce(sum, [](float x, float y) { return x + y; });
        if (is_own && k % chunk == 0) *bias_at(k, row) = -B::bias * sum;
      }
    }
    mainloop([&](int step, int) { return a + step * block_k; }, [](int, int) {});
  }

  // The mainloop for an A whose rows are `pitch` apart in memory.
  GC_INLINE void multiply(const T* source, int64_t pitch, int first_row) const {
    constexpr int width = 16 / sizeof(T), across = block_k / width;
    const auto a_of = [](int, int stage) { return reinterpret_cast<T*>(stage_at(stage) + Products * B::bytes); };
    const auto copy_a = [&](int step, int stage) {
      for_each_copy<rows * across, copiers>([&](unsigned n) {
        const int row = n / across, k = first_k + step * block_k + n % across * width;
        T* const to = a_of(step, stage) + offset_in_a(row, n % across * width);
        copy_up_to<false>(to, source, minimum(first_row + row, M - 1) * pitch + k, B::k_unit % block_k ? end_k - k : width);
      });
    };
#pragma unroll 1
    for (int step = 0; step < Stages && is_copier(); ++step) copy_a(step, step);
    cp_async_commit();
    cp_async_wait<0>();
    mainloop(a_of, copy_a);
  }

  // Starts the `epilogue` on this thread's vector of a `round` of the tile. What it returns finishes that vector.
  template <int Width, int... Numbers, typename Epilogue, typename Index>
  GC_INLINE auto start_epilogue(Epilogue epilogue, Index first_row, unsigned round = 0) const {
    const unsigned n = (round * 256 + threadIdx.x) * Width, row = minimum<unsigned>(n / block_n, rows - 1), column = n % block_n;
    const auto finish = epilogue(first_row + Index(row), first_column + Index(column));
    return [=] {
      if (n < rows * block_n) finish(add_slices<Width>(Numbers, row, column)...);
    };
  }

 private:
  struct Sums {
    float main[warp_slabs][row_tiles][4] = {}, corrections[warp_slabs][row_tiles][4] = {};
  };

  static GC_INLINE bool is_copier() { return int(threadIdx.x) >= 256 - copiers; }
  static GC_INLINE int slice() { return threadIdx.x / 32 / warps_n; }
  static GC_INLINE int column_of(int slab) { return (threadIdx.x / 32 % warps_n * warp_slabs + slab) * 16; }
  static GC_INLINE int row_of(int tile, int row) { return 8 * tile + 8 <= rows ? 8 * tile + row : minimum(8 * tile + row, rows - 1); }
  static GC_INLINE int offset_in_a(int row, int k) { return HoldsA ? row * a_pitch + k : swizzled<T, block_k>(row, k) / sizeof(T); }
  static GC_INLINE const char* tile_of(const char* stage, int slab) { return stage + column_of(slab) / block_n * B::bytes; }
  static GC_INLINE char* stage_at(int stage) { return shared<char>() + stages_offset + stage * stage_bytes; }
  static GC_INLINE float* bias_at(unsigned k, int row) { return reinterpret_cast<float*>(shared<char>() + biases_offset) + k / chunk * even_rows + row; }
  static GC_INLINE float* sum_at(int product, int slice, int row, int column) {
    return shared<float>() + ((product * KSlices + slice) * rows + row) * sums_pitch + column;
  }

  GC_INLINE void copy_weights(int step, int stage) const {
    unrolled<Products>([&](int n) { weights[n].template copy<copiers, M <= BlockM>(stage_at(stage) + n * B::bytes, first_column, first_k + step * block_k, end_k); });
  }

  template <typename AOf, typename CopyA>
  GC_INLINE void mainloop(AOf a_of, CopyA copy_a) const {
    const bool is_working = warps_n * KSlices == 8 || slice() < KSlices;
    Sums sums;
#pragma unroll 1
    for (int step = 0, stage = 0; step < Steps; ++step, stage = stage + 1 < Stages ? stage + 1 : 0) {
      cp_async_wait<(Stages > 2 ? Stages - 2 : 0)>();
      __syncthreads();
      if (const int next = step - 1 + Stages, spent = (stage ? stage : Stages) - 1; step > 0 && is_copier()) {
        if (next < Steps) copy_weights(next, spent), copy_a(next, spent);
        cp_async_commit();
      }
      if (!is_working) continue;
      if constexpr (Where == Scaling::Weights) {
#pragma unroll (warp_slabs * row_tiles > 4 ? 2 : copiers < 256 ? 8 : 4)
        for (int k = 0; k < run; k += 32) multiply_32(sums, a_of(step, stage), stage_at(stage), slice() * run, k);
      } else {
#pragma unroll 4
        for (int k = 0; k < run; k += chunk) multiply_chunk(sums, a_of(step, stage), stage_at(stage), step, k);
      }
    }
    __syncthreads();  // the sums take the place of the stages
    if (is_working) store_slice(sums);
    __syncthreads();
  }

  // Multiplies a chunk by its integers, and adds its sums, scaled.
  static GC_INLINE void multiply_chunk(Sums& sums, const T* a, const char* stage, int step, int k) {
    const int first = slice() * run;
    Sums own;
    if constexpr (Where == Scaling::BiasedSums) {
      const auto biases = load<2>(bias_at(step * block_k + first, minimum<int>(threadIdx.x % 4 * 2, even_rows - 2)) + k / chunk * even_rows);
      unrolled<4 * warp_slabs>([&](int n) { own.main[n / 4][0][n % 4] = biases[n % 2]; });
    }
    unrolled<chunk / 32>([&](int j) { multiply_32(own, a, stage, first, k + 32 * j); });
    unrolled<4 * warp_slabs>([&](int n) {
      const float scale = float(B::scale(tile_of(stage, n / 4), column_of(n / 4) % block_n, first, k, n % 4 / 2));
      sums.main[n / 4][0][n % 4] = multiply_add(own.main[n / 4][0][n % 4], scale, sums.main[n / 4][0][n % 4]);
    });
  }

  // Multiplies 32 of k, which begin `k` after the warp's `first` of a stage.
  static GC_INLINE void multiply_32(Sums& sums, const T* a, const char* stage, int first, int k) {
    const unsigned lane = threadIdx.x % 32;
    WeightFragments<T> b[warp_slabs];
    unrolled<warp_slabs>([&](int x) { b[x] = B::template fragments<Where>(tile_of(stage, x), column_of(x) % block_n, first, k); });
    if constexpr (is_half<T>) {
      unrolled<row_tiles>([&](int y) {
        uint32_t words[4];
        ldmatrix<false>(words, a + offset_in_a(row_of(y, lane % 8), first + k + lane / 8 * 8));
        unrolled<2 * warp_slabs>([&](int n) { mma_sync<T>(sums.main[n / 2][y], b[n / 2].of[n % 2], words[n % 2 * 2], words[n % 2 * 2 + 1]); });
      });
    } else {
      float highs[warp_slabs][row_tiles][4] = {};
      unrolled<4>([&](int j) {
        uint32_t b_high[warp_slabs][4], b_low[warp_slabs][4];
        unrolled<4 * warp_slabs>([&](int n) { split(__uint_as_float(b[n / 4].of[j][n % 4]), b_high[n / 4][n % 4], b_low[n / 4][n % 4]); });
        unrolled<row_tiles>([&](int y) {
          const auto pair = load<2>(a + offset_in_a(row_of(y, lane / 4), first + k + 8 * j + lane % 4 * 2));
          uint32_t high[2], low[2];
          unrolled<2>([&](int i) { split(pair[i], high[i], low[i]); });
          unrolled<warp_slabs>([&](int x) {
            mma_sync<T>(sums.corrections[x][y], b_high[x], low[0], low[1]);
            mma_sync<T>(highs[x][y], b_high[x], high[0], high[1]);
            mma_sync<T>(sums.corrections[x][y], b_low[x], high[0], high[1]);
          });
        });
      });
      unrolled<warp_slabs * row_tiles * 4>([&](int n) { sums.main[n / 4 / row_tiles][n / 4 % row_tiles][n % 4] += highs[n / 4 / row_tiles][n / 4 % row_tiles][n % 4]; });
    }
  }

  static GC_INLINE void split(float x, uint32_t& high, uint32_t& low) {
    high = __float_as_uint(truncated_high(x)), low = __float_as_uint(bounded_low(x, truncated_high(x)));
  }

  static GC_INLINE void store_slice(const Sums& sums) {
    unrolled<warp_slabs * row_tiles * 4>([&](int n) {
      const int x = n / 4 / row_tiles, y = n / 4 % row_tiles, row = 8 * y + threadIdx.x % 4 * 2 + n % 2;
      const int column = column_of(x) + threadIdx.x % 32 / 4 + n / 2 % 2 * 8;
      const float sum = is_half<T> ? sums.main[x][y][n % 4] : add_correction(sums.main[x][y][n % 4], sums.corrections[x][y][n % 4]);
      if (rows == BlockM || row < rows) *sum_at(column / block_n, slice(), row, column % block_n) = sum;
    });
  }

  template <int Width>
  static GC_INLINE Vector<float, Width> add_slices(int product, int row, int column) {
    auto sums = load<Width>(sum_at(product, 0, row, column));
    unrolled<KSlices - 1>([&](int n) {
      const auto more = load<Width>(sum_at(product, n + 1, row, column));
      unrolled<Width>([&](int i) { sums[i] += more[i]; });
    });
    return sums;
  }
};

}  // namespace gc
