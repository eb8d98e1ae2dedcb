// The engine of attention for any card, type and view. The whole block loads each tile, and then
// multiplies it by mma.sync, or else by FMA. Meanwhile the next tiles travel to its registers.
// For mma.sync, a float32 tile is stored as the two planes of 3xTF32 (tf32.cuh).
#pragma once

#include "ampere.cuh"
#include "attention/attention.cuh"
#include "tf32.cuh"

namespace gc {

// `read(batch, head, time, at)` gives a vector of a head of Seqlen x HeadDim. This adds zeros around it.
template <int Seqlen, int HeadDim, typename Read>
struct PaddedReader {
  Read read;

  GC_INLINE auto operator()(int batch, int head, int time, int at) const {
    return time < Seqlen && at < HeadDim ? read(batch, head, time, at) : decltype(read(0, 0, 0, 0)){};
  }
};

template <int Seqlen, int HeadDim, typename Read>
GC_INLINE PaddedReader<Seqlen, HeadDim, Read> padded(Read read) { return {read}; }

// A streamed array whose rows are whole, aligned vectors. cp.async copies its tiles, which takes no registers.
template <typename T, int Seqlen, int HeadDim, int64_t BatchStride, int64_t HeadStride, int64_t TimeStride>
struct StridedHeads {
  const T* memory;

#ifndef GC_LACKS_CP_ASYNC
  template <int Rows, int PaddedDim, int Threads>
  GC_INLINE void copy(T* tile, int pitch, int batch, int head, int first) const {
    constexpr int across = PaddedDim * sizeof(T) / 16, width = PaddedDim / across;
    const T* const from = memory + batch * BatchStride + head * HeadStride + first * TimeStride;
    unrolled<(Rows * across + Threads - 1) / Threads>([&](int round) {
      const unsigned n = round * Threads + threadIdx.x;
      const int row = Threads % across ? n / across : round * (Threads / across) + threadIdx.x / across;
      const int at = (Threads % across ? n : threadIdx.x) % across * width;
      const bool is_inside = (Seqlen % Rows == 0 || first + row < Seqlen) && (HeadDim == PaddedDim || at < HeadDim);
      if (Rows * across % Threads == 0 || row < Rows) cp_async_streaming(tile + row * pitch + at, from + (is_inside ? row * TimeStride + at : 0), 16 * is_inside);
    });
    cp_async_commit();
  }
#endif
};

template <typename T, int BlockM, int BlockN, int HeadDim, int Owned, bool UsesMma, bool CopiesAsync = false>
class BlockAttention {
  static constexpr int vector = 16 / sizeof(T), pitch = HeadDim + vector;  // the padding spreads rows over the banks
  static constexpr bool is_split = UsesMma && !is_half<T>;
  static constexpr int plane = (Owned * BlockM + 2 * BlockN) * pitch;

  static constexpr int threads = 2 * BlockM;
  static constexpr bool loads_ahead = !CopiesAsync && BlockN * HeadDim * sizeof(Wide<T>) <= 64 * threads;  // in 32 registers

  // Stores a vector at offset `n` of a tile.
  template <typename Values>
  static GC_INLINE void put(T* to, int n, Values values) {
    T* const at = to + n / HeadDim * pitch + n % HeadDim;
    if constexpr (is_split) {
      Values lows = values;
      unrolled<sizeof values / 4>([&](int i) { values[i] = truncated_high(lows[i]), lows[i] = rounded_low(lows[i], values[i]); });
      gc::store(at + plane, lows);
    }
    gc::store(at, values);
  }

  // A thread's vectors of a tile.
  template <int Rows, typename Read>
  struct Share {
    using Values = decltype((*static_cast<Read*>(nullptr))(0, 0, 0, 0));
    static constexpr int width = sizeof(Values) / sizeof(Wide<T>), count = (Rows * HeadDim + threads * width - 1) / (threads * width);
    Values vectors[loads_ahead ? count : 1];

    template <typename Visit>
    static GC_INLINE void for_each(Visit visit) {
      unrolled<loads_ahead ? count : 0>([&](int x) {
        if (const int n = (x * threads + threadIdx.x) * width; n < Rows * HeadDim) visit(x, n);
      });
    }

    GC_INLINE void load(const Read& read, int batch, int head, int first) {
      for_each([&](int x, int n) { vectors[x] = read(batch, head, first + n / HeadDim, n % HeadDim); });
    }

    GC_INLINE void store(T* to) const {
      for_each([&](int x, int n) { put(to, n, vectors[x]); });
    }
  };

  template <int Rows, int Seqlen, int Dim, int64_t... Strides>
  struct Share<Rows, StridedHeads<T, Seqlen, Dim, Strides...>> {};

  template <typename Own0, typename Own1, typename Stream0, typename Stream1>
  struct Engine {
    using Acc = Wide<T>;
    static constexpr int block_n = BlockN, head_dim = HeadDim;
    Own0 own0;
    Own1 own1;
    Stream0 stream0;
    Stream1 stream1;
    Share<BlockN, Stream0> next0;
    Share<BlockN, Stream1> next1;

    struct WideFragment {
      Acc words[BlockN / 2];
    };

    static GC_INLINE int warp() { return threadIdx.x / 32; }
    static GC_INLINE void* staging() { return shared<char>() + warp() * staging_bytes; }

    template <typename WorkTile>
    GC_INLINE void begin_work(const WorkTile& work) {
      if ((loads_ahead || CopiesAsync) && work.steps() > 0) load_tiles(work, 0);
      fill<BlockM>(own(0), own0, work.batch, work.head, work.first);
      if constexpr (Owned > 1) fill<BlockM>(own(1), own1, work.batch, work.head, work.first);
    }

    template <typename WorkTile>
    GC_INLINE void load_tiles(const WorkTile& work, int step) {
      const int head = work.stream_head(step), first = work.stream_first(step);
      if constexpr (CopiesAsync) {
        stream0.template copy<BlockN, HeadDim, threads>(tile(0), pitch, work.batch, head, first);
        stream1.template copy<BlockN, HeadDim, threads>(tile(1), pitch, work.batch, head, first);
      } else {
        next0.load(stream0, work.batch, head, first), next1.load(stream1, work.batch, head, first);
      }
    }

    static GC_INLINE void end_work() { __syncthreads(); }  // the staging buffers take the place of the tiles

    // Both of a step's tiles are loaded at once.
    template <int Array, typename WorkTile>
    GC_INLINE int wait_for_tile(const WorkTile& work, int step) {
      if constexpr (CopiesAsync) {
        if (Array == 0 && step > 0) __syncthreads(), load_tiles(work, step);
        cp_async_wait<1 - Array>();
        __syncthreads();
      } else if constexpr (Array == 0) {
        __syncthreads();
        if constexpr (loads_ahead) {
          next0.store(tile(0)), next1.store(tile(1));
          if (step + 1 < work.steps()) load_tiles(work, step + 1);
        } else {
          fill<BlockN>(tile(0), stream0, work.batch, work.stream_head(step), work.stream_first(step));
          fill<BlockN>(tile(1), stream1, work.batch, work.stream_head(step), work.stream_first(step));
        }
        __syncthreads();
      }
      return Array;
    }

    static GC_INLINE void release(int) {}
    template <typename... Registers> static GC_INLINE void begin_turn(const Registers&...) {}
    template <typename... Registers> static GC_INLINE void end_turn(const Registers&...) {}
    template <int Pending, typename... Registers> static GC_INLINE void wait_for_gemms(const Registers&...) {}

    template <int Array>
    static GC_INLINE void start_gemm_ss(Acc (&acc)[BlockN / 2], int stage) {
      unrolled<BlockN / 2>([&](int n) { acc[n] = 0; });
      gemm_ss(acc, own(Array) + 16 * warp() * pitch, tile(stage));
    }

    static GC_INLINE auto to_fragment(const Acc (&acc)[BlockN / 2]) {
      if constexpr (UsesMma && !is_split) {
        return PackedFragment<T, BlockN / 2>(acc);
      } else {
        WideFragment wide;
        unrolled<BlockN / 2>([&](int n) { wide.words[n] = acc[n]; });
        return wide;
      }
    }

    template <typename AFragment>
    static GC_INLINE void start_gemm_rs(Acc (&acc)[HeadDim / 2], const AFragment& a, int stage) {
      gemm_rs(acc, a.words, tile(stage));
    }
  };

 public:
  static constexpr int shared_bytes = with_staging<(1 + is_split) * plane * sizeof(T), BlockM / 16>;

  template <typename Scheduler, typename Own0, typename Own1, typename Stream0, typename Stream1, typename Compute>
  static GC_INLINE void run(Scheduler scheduler, Own0 own0, Own1 own1, Stream0 stream0, Stream1 stream1, Compute compute) {
    Engine<Own0, Own1, Stream0, Stream1> engine{own0, own1, stream0, stream1};
    scheduler([&](const auto& work) { compute(engine, work); });
  }

 private:
  static GC_INLINE T* own(int array) { return shared<T>() + array * BlockM * pitch; }
  static GC_INLINE T* tile(int stage) { return own(Owned) + stage * BlockN * pitch; }

  template <int Rows, typename Read>
  static GC_INLINE void fill(T* to, Read read, int batch, int head, int first) {
    constexpr int width = sizeof(read(0, 0, 0, 0)) / sizeof(Wide<T>);
#pragma unroll 4
    for (int start = 0; start < Rows * HeadDim; start += threads * width) {
      const int n = start + threadIdx.x * width;
      if (n >= Rows * HeadDim) break;
      put(to, n, read(batch, head, first + n / HeadDim, n % HeadDim));
    }
  }

  // Two MMAs side by side, each with a neighbouring pair of b's registers.
  static GC_INLINE void mma_pair(float* acc, const uint32_t (&a)[4], const uint32_t (&b)[4]) {
    mma_sync<T>(acc, a, b[0], b[1]);
    mma_sync<T>(acc + 4, a, b[2], b[3]);
  }

  static GC_INLINE void gemm_ss(Wide<T> (&acc)[BlockN / 2], const T* a, const T* b) {
    // The lanes' rows for ldmatrix, in the order in which each operand's registers must lie.
    const int lane = threadIdx.x % 32;
    const int a_offset = lane % 16 * pitch + lane / 16 * vector, b_offset = (lane / 16 * 8 + lane % 8) * pitch + lane / 8 % 2 * vector;
    if constexpr (is_split) {
      float corrections[BlockN / 2] = {};
      unrolled<HeadDim / 8>([&](int k) {
        uint32_t a_high[4], a_low[4], b_high[4], b_low[4];
        ldmatrix<false>(a_high, a + a_offset + 8 * k), ldmatrix<false>(a_low, a + plane + a_offset + 8 * k);
        unrolled<BlockN / 16>([&](int x) {
          const T* const rows = b + 16 * x * pitch + b_offset + 8 * k;
          ldmatrix<false>(b_high, rows), ldmatrix<false>(b_low, rows + plane);
          mma_pair(corrections + 8 * x, a_high, b_low);
          mma_pair(acc + 8 * x, a_high, b_high);
          mma_pair(corrections + 8 * x, a_low, b_high);
        });
      });
      unrolled<BlockN / 2>([&](int n) { acc[n] = add_correction(acc[n], corrections[n]); });
    } else if constexpr (UsesMma) {
      unrolled<HeadDim / 16>([&](int k) {
        uint32_t a_fragment[4], b_fragment[4];
        ldmatrix<false>(a_fragment, a + a_offset + 16 * k);
        unrolled<BlockN / 16>([&](int x) {
          ldmatrix<false>(b_fragment, b + 16 * x * pitch + b_offset + 16 * k);
          mma_pair(acc + 8 * x, a_fragment, b_fragment);
        });
      });
    } else {
#pragma unroll 2
      for (int k = 0; k < HeadDim; k += vector) {
        const Vector<Wide<T>, vector> a_fragment[2] = {load<vector>(a + fragment_row(0) * pitch + k), load<vector>(a + fragment_row(2) * pitch + k)};
        unrolled<BlockN / 4>([&](int x) {
          const int n = x / 2 * 4 + x % 2;
          const auto b_fragment = load<vector>(b + fragment_column(n) * pitch + k);
          unrolled<2 * vector>([&](int i) { acc[n + i % 2 * 2] = multiply_add(a_fragment[i % 2][i / 2], b_fragment[i / 2], acc[n + i % 2 * 2]); });
        });
      }
    }
  }

  template <typename Element>
  static GC_INLINE void gemm_rs(Wide<T> (&acc)[HeadDim / 2], const Element* a, const T* b) {
    const int lane = threadIdx.x % 32;
    if constexpr (is_split) {
      // A lane's two neighbouring columns of A serve as an MMA's k and k + 4.
      uint32_t a_high[BlockN / 8][4], a_low[BlockN / 8][4];
      unrolled<BlockN / 2>([&](int n) {
        const float high = truncated_high(a[n]);
        const int word = n % 2 * 2 + n / 2 % 2;
        a_high[n / 4][word] = __float_as_uint(high), a_low[n / 4][word] = __float_as_uint(rounded_low(a[n], high));
      });
      const uint32_t* const own = reinterpret_cast<const uint32_t*>(b) + lane % 4 * 2 * pitch + lane / 4;
      unrolled<HeadDim / 8>([&](int x) {
        float highs[4] = {}, corrections[4] = {};
        unrolled<BlockN / 8>([&](int k) {
          const uint32_t* const at = own + 8 * k * pitch + 8 * x;
          mma_sync<T>(corrections, a_high[k], at[plane], at[plane + pitch]);
          mma_sync<T>(highs, a_high[k], at[0], at[pitch]);
          mma_sync<T>(corrections, a_low[k], at[0], at[pitch]);
        });
        unrolled<4>([&](int i) { acc[4 * x + i] += add_correction(highs[i], corrections[i]); });
      });
    } else if constexpr (UsesMma) {
      unrolled<BlockN / 16 * (HeadDim / 16)>([&](int n) {
        const int k = n / (HeadDim / 16), x = n % (HeadDim / 16);
        const uint32_t a_fragment[4] = {a[4 * k], a[4 * k + 1], a[4 * k + 2], a[4 * k + 3]};
        uint32_t b_fragment[4];
        ldmatrix<true>(b_fragment, b + (16 * k + lane % 16) * pitch + 16 * x + lane / 16 * 8);
        mma_pair(acc + 8 * x, a_fragment, b_fragment);
      });
    } else {
      // A row of A is spread over four lanes, which take turns to show their elements.
      unrolled<BlockN / 4>([&](int own) {
        const int n = own / 2 * 4 + own % 2;
#pragma unroll 2
        for (int holder = 0; holder < 4; ++holder) {
          const Wide<T> a_fragment[2] = {shuffle(a[n], lane / 4 * 4 + holder), shuffle(a[n + 2], lane / 4 * 4 + holder)};
          const T* const b_row = b + (own / 2 * 8 + 2 * holder + own % 2) * pitch;
          unrolled<HeadDim / 8>([&](int x) {
            const auto b_fragment = load<2>(b_row + fragment_column(4 * x));
            unrolled<4>([&](int i) { acc[4 * x + i] = multiply_add(a_fragment[i / 2], b_fragment[i % 2], acc[4 * x + i]); });
          });
        }
      });
    }
  }
};

}  // namespace gc
