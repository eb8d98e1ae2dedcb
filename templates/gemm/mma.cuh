// A multistage GEMM by mma.sync, for blocks of eight warps. cp.async fills the stages.
#pragma once

#include "ampere.cuh"
#include "gemm/common.cuh"
#include "tf32.cuh"

namespace gc {

// One stage of an operand in shared memory: BlockMN by 128 bytes of k, in the major order that it has
// in global memory. A row here is a run of adjacent elements, whichever axis that is.
template <typename T, int BlockMN, Major Order>
struct MmaOperandTile {
  static constexpr int block_k = 128 / sizeof(T), vector = 16 / sizeof(T);
  static constexpr int rows = Order == Major::K ? BlockMN : block_k, columns = BlockMN * block_k / rows;
  // The padding sends the rows of a fragment to different banks.
  static constexpr int pitch = columns + (is_half<T> || (sizeof(T) == 4 && Order == Major::MN) ? 8 : 4);
  static constexpr int size = rows * pitch, vectors = rows * columns / vector;

  T* memory;

  // Starts to load the tile from a matrix of SizeMN x SizeK. What lies outside it becomes zero.
  template <int SizeMN, int SizeK, int64_t Pitch, typename Index>
  GC_INLINE void load(const T* matrix, Index first_mn, Index first_k) const {
    constexpr int all_rows = Order == Major::K ? SizeMN : SizeK, all_columns = Order == Major::K ? SizeK : SizeMN;
    fill<all_columns % vector != 0>([&](int row, int column) {
      const Index from_row = row + (Order == Major::K ? first_mn : first_k);
      const Index from_column = column + (Order == Major::K ? first_k : first_mn);
      const int count = from_row < all_rows ? minimum<Index>(all_columns - from_column, vector) : 0;
      return CopySource{count > 0 ? matrix + from_row * Index(Pitch) + from_column : matrix, maximum(count, 0) * int(sizeof(T))};
    });
  }

  // `find(mn, k)` gives the `Im2colSource` of each vector.
  template <typename Find, typename Index>
  GC_INLINE void load_im2col(Find find, Index first_mn, Index first_k) const {
    fill<false>([&](int row, int column) {
      const Im2colSource from = Order == Major::K ? find(first_mn + row, first_k + column) : find(first_mn + column, first_k + row);
      return CopySource{from.address, 16 * from.is_inside};
    });
  }

  // Loads 16 of m or n from `first_mn`, by 8 words from `k`, as mma.sync takes its A fragment.
  GC_INLINE void load_fragment(Word<T> (&fragment)[4], int first_mn, int k) const {
    const int lane = threadIdx.x % 32;
    if constexpr (sizeof(T) < 8 && Order == Major::K) {
      ldmatrix<false>(fragment, memory + (first_mn + lane % 16) * pitch + k + lane / 16 * vector);
    } else if constexpr (is_half<T>) {
      ldmatrix<true>(fragment, memory + (k + lane / 16 * 8 + lane % 8) * pitch + first_mn + lane / 8 % 2 * 8);
    } else {
#pragma unroll
      for (int n = 0; n < 4; ++n) {
        const int mn = first_mn + lane / 4 + n % 2 * 8, own_k = k + lane % 4 + n / 2 * 4;
        const int offset = Order == Major::K ? mn * pitch + own_k : own_k * pitch + mn;
        fragment[n] = reinterpret_cast<const Word<T>*>(memory)[offset];
      }
    }
  }

 private:
  struct CopySource {
    const void* from;
    int count;  // zeros make up the rest of 16
  };

  // `visit(n, row, column)` for each of this thread's vectors.
  template <typename Visit>
  static GC_INLINE void for_each_vector(Visit visit) {
#pragma unroll
    for (int n = 0; n < vectors; n += 256) {
      const int row = (n + threadIdx.x) / (columns / vector), column = threadIdx.x % (columns / vector) * vector;
      if (vectors % 256 == 0 || row < rows) visit(n / 256, row, column);
    }
  }

  // `locate(row, column)` gives the `CopySource` of each vector. Unless `IsRagged`, those are all or none.
  template <bool IsRagged, typename Locate>
  GC_INLINE void fill(Locate locate) const {
#ifdef GC_LACKS_CP_ASYNC
    // Without cp.async the tile goes through registers, with all the loads under way before the first store.
    Vector<uint32_t, 4> held[(vectors + 255) / 256];
    for_each_vector([&](int n, int row, int column) {
      const CopySource bytes = locate(row, column);
      held[n] = load_if<4>(bytes.count > 0, static_cast<const uint32_t*>(bytes.from));
#pragma unroll
      for (int i = 0; IsRagged && i < 4; ++i) held[n][i] &= bytes.count >= 4 * i + 4 ? ~0u : bytes.count > 4 * i ? 0xffff : 0;
    });
    for_each_vector([&](int n, int row, int column) { store(reinterpret_cast<uint32_t*>(memory + row * pitch + column), held[n]); });
#else
    for_each_vector([&](int, int row, int column) {
      const CopySource bytes = locate(row, column);
      cp_async(memory + row * pitch + column, bytes.from, bytes.count);
    });
#endif
  }
};

// With two `Planes`, the operands are the high and low parts of 3xTF32 (tf32.cuh).
template <typename T, int BlockM, int BlockN, int WarpsM, Major MajorA, Major MajorB, int Planes, int Stages>
class MmaGemm {
  using A = MmaOperandTile<T, BlockM, MajorA>;
  using B = MmaOperandTile<T, BlockN, MajorB>;
  static constexpr int warp_m = BlockM / WarpsM, warp_n = BlockN * WarpsM / 8;
  using Accumulators = Wide<T>[warp_m / 16][warp_n / 2];

 public:
  static constexpr int shared_bytes = with_staging<Stages * Planes * (A::size + B::size) * sizeof(T), 8>;

  static GC_INLINE A a(int stage, int plane) {
    return {shared<T>() + (stage * Planes + plane) * (A::size + B::size)};
  }
  static GC_INLINE B b(int stage, int plane) { return {a(stage, plane).memory + A::size}; }

  // `load(stage, step)` starts the copies for a step. They run Stages - 1 steps ahead.
  template <typename Load>
  GC_INLINE void mainloop(int steps, Load load) {
    const auto start = [&](int step) {
      if (step < steps) load(step % Stages, step);
      cp_async_commit();
    };
#pragma unroll 1
    for (int step = 0; step < Stages - 1; ++step) start(step);
    [[maybe_unused]] Accumulators corrections = {};
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      cp_async_wait<Stages - 2>();
      __syncthreads();
      // Two warps share a tensor core. They start their copies half a step apart, so it is never idle.
      const auto before_half = [&](int half) {
        if (half == warp() / 4) start(step + Stages - 1);
      };
      if constexpr (Planes == 1) {
        mma_step(step % Stages, acc_, corrections, before_half);
      } else {
        Accumulators highs = {};
        mma_step(step % Stages, highs, corrections, before_half);
        for_each([&](int y, int n) { acc_[y][n] += highs[y][n]; });
      }
    }
    if constexpr (Planes == 2) {
      for_each([&](int y, int n) { acc_[y][n] = add_correction(acc_[y][n], corrections[y][n]); });
    }
  }

  template <typename Result, int Width, int Overlap, typename Epilogue, typename Index>
  GC_INLINE void run_epilogue(Epilogue epilogue, Index first_row, Index first_column) const {
    __syncthreads();  // the staging buffers take the place of the stages
#pragma unroll
    for (int y = 0; y < warp_m / 16; ++y) {
      warp_epilogue<Result, Width, warp_n, Overlap>(acc_[y], shared<char>() + warp() * staging_bytes, epilogue,
                                                    first_row + row() + 16 * y, first_column + column());
    }
  }

 private:
  static GC_INLINE int warp() { return threadIdx.x / 32; }
  static GC_INLINE int row() { return warp() % WarpsM * warp_m; }
  static GC_INLINE int column() { return warp() / WarpsM * warp_n; }

  template <typename Visit>
  static GC_INLINE void for_each(Visit visit) {
    unrolled<warp_m * warp_n / 32>([&](int n) { visit(n / (warp_n / 2), n % (warp_n / 2)); });
  }

  template <typename Tile>
  static GC_INLINE void load_fragment(Word<T> (&fragment)[4], Tile tile, int first_mn, int k) {
    tile.load_fragment(fragment, first_mn, k);
    if constexpr (is_same<T, float> && Planes == 1) {  // mma.sync itself would truncate
#pragma unroll
      for (uint32_t& word : fragment) word = round_to_tf32(word);
    }
  }

  template <typename BeforeHalf>
  static GC_INLINE void mma_step(int stage, Accumulators& acc, Accumulators& corrections, BeforeHalf before_half) {
#pragma unroll
    for (int k = 0; k < A::block_k; k += is_half<T> ? 16 : 8) {
      if (k % (A::block_k / 2) == 0) before_half(k > 0);
      Word<T> a_fragment[Planes][4], b_fragments[warp_n / 16][Planes][4];
#pragma unroll
      for (int n = 0; n < warp_n / 16 * Planes; ++n) {
        load_fragment(b_fragments[n / Planes][n % Planes], b(stage, n % Planes), column() + n / Planes * 16, k);
      }
#pragma unroll
      for (int y = 0; y < warp_m / 16; ++y) {
#pragma unroll
        for (int plane = 0; plane < Planes; ++plane) load_fragment(a_fragment[plane], a(stage, plane), row() + 16 * y, k);
#pragma unroll
        for (int x = 0; x < warp_n / 16; ++x) {
          mma_16x16<T>(acc[y] + 8 * x, a_fragment[0], b_fragments[x][0]);
          if constexpr (Planes == 2) {
            mma_16x16<T>(corrections[y] + 8 * x, a_fragment[0], b_fragments[x][1]);
            mma_16x16<T>(corrections[y] + 8 * x, a_fragment[1], b_fragments[x][0]);
          }
        }
      }
    }
  }

  Accumulators acc_ = {};
};

}  // namespace gc
