// Depthwise convolutions, and those of other narrow groups, which leave tensor cores nothing to sum.
//
// A thread keeps the weights of a few channels in registers, and marches down a strip of a few columns.
// It loads each row of the image once, a step early, and adds it to all the rows of outputs that are still
// open. Neighbouring threads have neighbouring channels, so every access is coalesced without shared memory.
#pragma once

#include "gemm/common.cuh"
#include "math.cuh"

namespace gc {

// A tile's outputs lie `Dilation` apart, so that they share inputs as if there were no dilation.
template <int Inputs, int Outputs, int Taps, int Stride, int Dilation, int Before, int Tile>
struct ConvAxis {
  static constexpr int inputs = Inputs, outputs = Outputs, taps = Taps, stride = Stride, dilation = Dilation, tile = Tile;
  static constexpr int tiles = Dilation * (((Outputs + Dilation - 1) / Dilation + Tile - 1) / Tile);
  static constexpr int span = (Tile - 1) * Stride + Taps, last_first = Dilation - 1 + (tiles - Dilation) * Tile;
  int first;  // output

  GC_INLINE explicit ConvAxis(unsigned number) : first(number % Dilation + number / Dilation * Tile * Dilation) {}
  GC_INLINE int output(int n) const { return first + n * Dilation; }
  GC_INLINE int input(int n) const { return first * Stride + n * Dilation - Before; }
  GC_INLINE int inputs_before(int pixel) const { return (maximum(pixel - input(0), 0) + Dilation - 1) / Dilation; }

  // The constant tests spare most columns any test at all.
  GC_INLINE bool has_output(int n) const { return last_first + n * Dilation < Outputs || output(n) < Outputs; }
  GC_INLINE bool has_input(int n) const {
    return (n * Dilation >= Before || input(n) >= 0) && (last_first * Stride + n * Dilation - Before < Inputs || input(n) < Inputs);
  }
};

// Elements as memory has them. They are widened only when they are used, so that nothing waits for the load.
template <typename T, int N, bool IsHalf = is_half<T>>
struct Packed {
  Vector<T, N> elements;

  GC_INLINE void load_if(bool is_inside, const T* from) { elements = gc::load_if<N>(is_inside, from); }
  GC_INLINE T operator[](int i) const { return elements[i]; }
};

template <typename T, int N>
struct Packed<T, N, true> {
  using Pairs = Vector<uint32_t, (N + 1) / 2>;
  Pairs pairs;

  GC_INLINE void load_if(bool is_inside, const T* from) {
    expect_aligned(from, N * sizeof(T));
    if constexpr (N == 1) pairs[0] = is_inside ? from->bits : 0;
    else pairs = is_inside ? *reinterpret_cast<const Pairs*>(from) : Pairs{};
  }

  GC_INLINE float operator[](int i) const { return i % 2 ? T::high(pairs[i / 2]) : T::low(pairs[i / 2]); }
};

// Each group takes `Inputs` channels to `Outputs`. A thread has `Width` channels of the output.
template <typename T, typename Index, int Batch, typename Down, typename Across, int Groups, int Inputs, int Outputs, int Width, int LoadWidth>
class DepthwiseConv {
  using Acc = Vector<Wide<T>, Width>;
  static constexpr bool is_depthwise = Inputs == 1 && Outputs == 1;
  static constexpr int loads = (is_depthwise ? Width : Inputs) / LoadWidth;  // for a pixel
  static constexpr int open_rows = (Down::taps + Down::stride - 1) / Down::stride, steps = Down::tile + open_rows - 1;
  static constexpr int row_weights = Across::taps * Inputs;

  // The rows of the image that one step takes in.
  static constexpr int step_rows = Down::stride < Down::taps ? Down::stride : Down::taps;
  struct Rows {
    Packed<T, LoadWidth> pixels[step_rows][Across::span][loads];
  };

  struct WideRows {
    Wide<T> pixels[step_rows][Across::span][loads * LoadWidth];

    GC_INLINE explicit WideRows(const Rows& rows) {
      unrolled<step_rows * Across::span * loads * LoadWidth>([&](int n) {
        const int channel = n % (loads * LoadWidth), x = n / (loads * LoadWidth) % Across::span, y = n / (loads * LoadWidth) / Across::span;
        pixels[y][x][channel] = rows.pixels[y][x][channel / LoadWidth][channel % LoadWidth];
      });
    }
  };

  struct Strip {
    Index image;
    Down down;
    Across across;
    const T* corner;

    GC_INLINE Strip(Index number, Index channel, const T* images)
        : image(number / Across::tiles / Down::tiles), down(number / Across::tiles % Down::tiles), across(number % Across::tiles) {
      const Index pixel = (image * Down::inputs + down.input(0)) * Across::inputs + across.input(0);
      corner = images + pixel * (Groups * Inputs) + channel / Outputs * Inputs;
    }

    GC_INLINE Index pixel(int row, int column) const { return (image * Down::outputs + down.output(row)) * Across::outputs + across.output(column); }
    GC_INLINE bool has_row(int row) const { return unsigned(row) < Down::tile && down.output(row) < Down::outputs; }
    GC_INLINE bool has_input_row(int row) const { return row < Down::span && unsigned(down.input(row)) < Down::inputs; }

    template <bool IsInside>
    GC_INLINE void load(Rows& rows, int step) const {
      unrolled<step_rows>([&](int y) {
        const int row = step * Down::stride + y;
        const T* const from = corner + Index(row) * Down::dilation * Across::inputs * (Groups * Inputs);
        const bool is_inside = IsInside || has_input_row(row);
        unrolled<Across::span * loads>([&](int n) {
          const int x = n / loads, part = n % loads;
          rows.pixels[y][x][part].load_if(is_inside && across.has_input(x), from + x * Across::dilation * (Groups * Inputs) + part * LoadWidth);
        });
      });
    }
  };

  // Visits each product of a step that goes to one open row, `age` steps old: `visit(column, weight, i, input)`.
  template <typename Visit>
  static GC_INLINE void for_each_product(const WideRows& rows, int age, Visit visit) {
    unrolled<Down::stride * row_weights>([&](int n) {
      const int y = n / row_weights, tap = n % row_weights / Inputs, weight = age * Down::stride * row_weights + n;
      if (age * Down::stride + y >= Down::taps) return;
      unrolled<Across::tile * Width>([&](int m) {
        const int column = m / Width, i = m % Width, channel = is_depthwise ? i : n % Inputs;
        visit(column, weight, i, rows.pixels[y][column * Across::stride + tap][channel]);
      });
    });
  }

 public:
  static constexpr unsigned vectors = Groups * Outputs / Width;
  static constexpr Index strips = Index(Batch) * Down::tiles * Across::tiles;
  template <int Threads>
  static constexpr int shared_bytes = Threads * row_weights * sizeof(Acc);

  template <typename Weight, typename Epilogue>
  static GC_INLINE void output(Index number, Index channel, const T* images, Weight weight, Epilogue epilogue) {
    const Strip strip(number, channel, images);
    // With a stride of 1, the steps skip the rows of padding. Under a tall window those are much of the work.
    constexpr bool skips = Down::stride == 1;
    const int first = skips ? minimum(strip.down.inputs_before(0), steps) : 0;
    const int end = skips ? minimum(strip.down.inputs_before(Down::inputs), steps) : steps;
    Rows next;
    if (first < end) strip.template load<skips>(next, first);
    Acc weights[Down::taps * row_weights], open[open_rows][Across::tile] = {};
    Wide<T> of_padding = 0;  // or NaN, if a weight is not finite
    unrolled<Down::taps * row_weights>([&](int n) {
      weights[n] = weight(n);
      unrolled<Width>([&](int i) { of_padding = multiply_add(weights[n][i], Wide<T>(0), of_padding); });
    });
    const auto grow_older = [&](int age) { unrolled<Across::tile>([&](int x) { open[age][x] = age ? open[age - 1][x] : Acc{}; }); };
    const auto finish = [&](int step) {
      const int row = step - (open_rows - 1);
      if (!strip.has_row(row)) return;
      Acc (&sums)[Across::tile] = open[open_rows - 1];
#pragma unroll 1
      for (int n = 0; skips && of_padding != 0 && n < Down::taps * row_weights; ++n) {
        if (strip.has_input_row(row + n / row_weights)) continue;
        const Acc skipped = weight(n);
        unrolled<Across::tile * Width>([&](int m) { sums[m / Width][m % Width] += 0 * skipped[m % Width]; });
      }
      unrolled<Across::tile>([&](int x) {
        if (strip.across.has_output(x)) epilogue(strip.pixel(row, x), sums[x]);
      });
    };
#pragma unroll 1
    for (int step = first; step < end; ++step) {
      const WideRows rows(next);
      strip.template load<skips>(next, skips ? minimum(step + 1, end - 1) : step + 1);
      unrolled<open_rows>([&](int n) {
        const int age = open_rows - 1 - n;
        grow_older(age);
        for_each_product(rows, age, [&](int x, int w, int i, Wide<T> input) { open[age][x][i] = multiply_add(input, weights[w][i], open[age][x][i]); });
      });
      finish(step);
    }
    // The rows that end in padding, and then any that lie wholly in the padding above.
#pragma unroll 1
    for (int n = end; skips && n < steps + maximum(first - (open_rows - 1), 0); ++n) {
      unrolled<open_rows>([&](int m) { grow_older(open_rows - 1 - m); });
      if (n >= steps) unrolled<Across::tile>([&](int x) { open[open_rows - 1][x] = {}; });
      finish(n < steps ? n : n - steps + open_rows - 1);
    }
  }

  // The same march with the roles changed: the open rows hold the output's gradient, and the weights are the
  // sums. A block has `Lanes` vectors of channels. Its threads' sums are added in order, to one of `Splits`.
  template <int Threads, int Lanes, int Splits>
  static GC_INLINE void weight_gradient(Index tile, const T* images, const T* grad, Wide<T>* partial_sums) {
    constexpr int channel_tiles = (vectors + Lanes - 1) / Lanes, workers = Threads / Lanes;
    const Index split = tile / channel_tiles, vector = tile % channel_tiles * Lanes + threadIdx.x % Lanes;
    const int worker = threadIdx.x / Lanes;
    Acc sums[Down::taps * row_weights] = {};
#pragma unroll 1
    for (Index number = split * workers + worker; number < strips && vector < vectors; number += Splits * workers) {
      const Strip strip(number, vector * Width, images);
      Rows next;
      Packed<T, Width> next_grads[Across::tile];
      const auto load = [&](int step) {
        strip.template load<false>(next, step);
        unrolled<Across::tile>([&](int x) {
          next_grads[x].load_if(strip.has_row(step) && strip.across.has_output(x), grad + strip.pixel(step, x) * (Groups * Outputs) + vector * Width);
        });
      };
      load(0);
      Acc open[open_rows][Across::tile] = {};
#pragma unroll 1
      for (int step = 0; step < steps; ++step) {
        const WideRows rows(next);
        unrolled<open_rows * Across::tile * Width>([&](int n) {
          const int age = open_rows - 1 - n / Width / Across::tile, x = n / Width % Across::tile, i = n % Width;
          open[age][x][i] = age ? open[age - 1][x][i] : next_grads[x][i];
        });
        load(step + 1);
        // An output that does not exist is skipped. As a zero, it would make NaN of an infinite input.
        unrolled<open_rows>([&](int age) {
          if (!strip.has_row(step - age)) return;
          for_each_product(rows, age, [&](int x, int w, int i, Wide<T> input) {
            if (strip.across.has_output(x)) sums[w][i] = multiply_add(input, open[age][x][i], sums[w][i]);
          });
        });
      }
    }
    unrolled<Down::taps>([&](int y) {
      unrolled<row_weights>([&](int n) { shared<Acc>()[n * Threads + threadIdx.x] = sums[y * row_weights + n]; });
      __syncthreads();
      for (int n = worker; n < row_weights && vector < vectors; n += workers) {
        Acc total = {};
        for (int other = 0; other < workers; ++other) {
          const Acc term = shared<Acc>()[n * Threads + other * Lanes + threadIdx.x % Lanes];
          unrolled<Width>([&](int i) { total[i] += term[i]; });
        }
        store(partial_sums + (((split * Down::taps + y) * row_weights + n) * vectors + vector) * Width, total);
      }
      __syncthreads();
    });
  }
};

}  // namespace gc
