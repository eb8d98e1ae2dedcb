// The engine of attention for any card, type and view. The whole block loads each tile, and then
// multiplies it by mma.sync, or else by ordinary arithmetic.
#pragma once

#include "ampere.cuh"
#include "attention/attention.cuh"

namespace gc {

// `read(batch, head, time, at)` gives a vector of a head that has Length x Size elements.
template <int Length, int Size, typename Read>
struct Array {
  Read read;

  GC_INLINE auto operator()(int batch, int head, int time, int at) const {
    return time < Length && at < Size ? read(batch, head, time, at) : decltype(read(0, 0, 0, 0)){};
  }
};

template <int Length, int Size, typename Read>
GC_INLINE Array<Length, Size, Read> array_of(Read read) { return {read}; }

template <typename T, int Rows, int Step, int Size, int Owned, bool UsesCores>
class BlockAttention {
  static constexpr int vector = 16 / sizeof(T), pitch = Size + vector;  // the padding spreads lines over the banks

  template <typename Own0, typename Own1, typename Other0, typename Other1>
  struct Engine {
    using Sum = Wide<T>;
    static constexpr int step = Step, size = Size;
    Own0 own0;
    Own1 own1;
    Other0 other0;
    Other1 other1;

    struct PlainWeights {
      Sum words[Step / 2];
    };

    static GC_INLINE int warp() { return threadIdx.x / 32; }
    static GC_INLINE void* strip() { return shared<char>() + warp() * strip_bytes; }

    template <typename Share>
    GC_INLINE void enter(const Share& share) const {
      fill<Rows>(own(0), own0, share.batch, share.head, share.first);
      if constexpr (Owned > 1) fill<Rows>(own(1), own1, share.batch, share.head, share.first);
    }

    static GC_INLINE void leave() { __syncthreads(); }  // the strips take the place of the tiles

    // Both of a step's tiles are loaded at once.
    template <int Array, typename Share>
    GC_INLINE int take(const Share& share, int step) const {
      if constexpr (Array == 0) {
        __syncthreads();
        fill<Step>(tile(0), other0, share.batch, share.other_head(step), share.other_first(step));
        fill<Step>(tile(1), other1, share.batch, share.other_head(step), share.other_first(step));
        __syncthreads();
      }
      return Array;
    }

    static GC_INLINE void release(int) {}
    template <typename... Registers> static GC_INLINE void begin_turn(const Registers&...) {}
    template <typename... Registers> static GC_INLINE void end_turn(const Registers&...) {}
    template <int Pending, typename... Registers> static GC_INLINE void await(const Registers&...) {}

    template <int Array>
    static GC_INLINE void start_scores(Sum (&scores)[Step / 2], int slot) {
      unrolled<Step / 2>([&](int n) { scores[n] = 0; });
      add_scores(scores, own(Array) + 16 * warp() * pitch, tile(slot));
    }

    static GC_INLINE auto weights(const Sum (&scores)[Step / 2]) {
      if constexpr (UsesCores) {
        return PackedWeights<T, Step / 2>(scores);
      } else {
        PlainWeights plain;
        unrolled<Step / 2>([&](int n) { plain.words[n] = scores[n]; });
        return plain;
      }
    }

    template <typename Weights>
    static GC_INLINE void start_sums(Sum (&sums)[Size / 2], const Weights& weights, int slot) {
      add_sums(sums, weights.words, tile(slot));
    }
  };

 public:
  template <typename Shares, typename Own0, typename Own1, typename Other0, typename Other1, typename Work>
  static GC_INLINE void run(Shares shares, Own0 own0, Own1 own1, Other0 other0, Other1 other1, Work work) {
    Engine<Own0, Own1, Other0, Other1> engine{own0, own1, other0, other1};
    shares([&](const auto& share) { work(engine, share); });
  }

 private:
  static GC_INLINE T* own(int array) { return shared<T>() + array * Rows * pitch; }
  static GC_INLINE T* tile(int slot) { return own(Owned) + slot * Step * pitch; }

  template <int Lines, typename Read>
  static GC_INLINE void fill(T* to, Read read, int batch, int head, int first) {
    constexpr int width = sizeof(read(0, 0, 0, 0)) / sizeof(Wide<T>);
#pragma unroll 4
    for (int turn = 0; turn < Lines * Size; turn += 2 * Rows * width) {
      const int n = turn + threadIdx.x * width;
      if (n < Lines * Size) store(to + n / Size * pitch + n % Size, read(batch, head, first + n / Size, n % Size));
    }
  }

  static GC_INLINE void add_scores(Wide<T> (&scores)[Step / 2], const T* rows, const T* columns) {
    if constexpr (UsesCores) {
      const int place = threadIdx.x % 16 * pitch + threadIdx.x % 32 / 16 * 8;
      unrolled<Size / 16>([&](int k) {
        uint32_t left[4], right[4];
        load_matrices<false>(left, rows + place + 16 * k);
        unrolled<Step / 16>([&](int x) {
          load_matrices<false>(right, columns + 16 * x * pitch + place + 16 * k);
          mma_square<T>(scores + 8 * x, left, right);
        });
      });
    } else {
#pragma unroll 2
      for (int k = 0; k < Size; k += vector) {
        const Vector<Wide<T>, vector> left[2] = {load<vector>(rows + row_of(0) * pitch + k), load<vector>(rows + row_of(2) * pitch + k)};
        unrolled<Step / 4>([&](int x) {
          const int n = x / 2 * 4 + x % 2;
          const auto right = load<vector>(columns + column_of(n) * pitch + k);
          unrolled<2 * vector>([&](int i) { scores[n + i % 2 * 2] = multiply_add(left[i % 2][i / 2], right[i / 2], scores[n + i % 2 * 2]); });
        });
      }
    }
  }

  template <typename Weight>
  static GC_INLINE void add_sums(Wide<T> (&sums)[Size / 2], const Weight* weights, const T* lines) {
    const int lane = threadIdx.x % 32;
    if constexpr (UsesCores) {
      unrolled<Step / 16 * (Size / 16)>([&](int n) {
        const int k = n / (Size / 16), x = n % (Size / 16);
        const uint32_t left[4] = {weights[4 * k], weights[4 * k + 1], weights[4 * k + 2], weights[4 * k + 3]};
        uint32_t right[4];
        load_matrices<true>(right, lines + (16 * k + lane / 16 * 8 + lane % 8) * pitch + 16 * x + lane / 8 % 2 * 8);
        mma_square<T>(sums + 8 * x, left, right);
      });
    } else {
      // A row's weights are spread over four lanes, which take turns to show theirs.
      unrolled<Step / 4>([&](int own) {
        const int n = own / 2 * 4 + own % 2;
#pragma unroll 2
        for (int holder = 0; holder < 4; ++holder) {
          const Wide<T> left[2] = {shuffle(weights[n], lane / 4 * 4 + holder), shuffle(weights[n + 2], lane / 4 * 4 + holder)};
          const T* const line = lines + (own / 2 * 8 + 2 * holder + own % 2) * pitch;
          unrolled<Size / 8>([&](int x) {
            const auto right = load<2>(line + column_of(4 * x));
            unrolled<4>([&](int i) { sums[4 * x + i] = multiply_add(left[i / 2], right[i % 2], sums[4 * x + i]); });
          });
        }
      });
    }
  }
};

}  // namespace gc
