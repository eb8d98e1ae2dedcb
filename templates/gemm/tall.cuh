// A GEMM of many rows and a small B, as in a narrow layer. It is bound by memory, so it is built for
// many warps with many loads in flight: B waits in shared memory, and each warp takes rows of A straight
// from global memory to mma.sync, and from there to the epilogue. After B is in, nothing synchronizes.
//
// An MMA does not care how k is numbered, nor the columns. So both are renumbered to give each lane
// neighbours: Depth / 4 elements of a row of A, and Width columns of a row of the result.
#pragma once

#include "ampere.cuh"
#include "gemm/common.cuh"

namespace gc {

// A warp has `Slabs` times 16 rows, and steps along k by `Depth`.
template <typename T, int K, int N, int Depth, int Width, int Slabs>
class TallGemm {
  static constexpr int run = Depth / 4, steps = (K + Depth - 1) / Depth;
  static constexpr int groups = (N + 4 * Width - 1) / (4 * Width), mmas = Width / 2;  // of 8 columns, in a group
  using Fragment = Vector<uint32_t, run / 2>;

  // `load(k)` gives a vector along k, with zeros past the end.
  template <typename Load>
  static GC_INLINE Fragment fragment(int step, Load load) {
    constexpr int width = sizeof(load(0)) / sizeof(float);
    float values[run];
    unrolled<run / width>([&](int n) {
      const auto vector = load(step * Depth + threadIdx.x % 4 * run + n * width);
      unrolled<width>([&](int i) { values[n * width + i] = vector[i]; });
    });
    Fragment packed;
    unrolled<run / 2>([&](int n) { packed[n] = T::pack(values[2 * n], values[2 * n + 1]); });
    return packed;
  }

 public:
  static constexpr int shared_bytes = groups * steps * mmas * 32 * sizeof(Fragment), warp_rows = 16 * Slabs;

  // Stores B as the lanes' fragments, in the order in which they are used.
  template <int Threads, typename LoadB>
  static GC_INLINE void stage(LoadB load_b) {
#pragma unroll 4
    for (int n = threadIdx.x / 32; n < groups * steps * mmas; n += Threads / 32) {
      const int own = threadIdx.x % 32 / 4, column = n / mmas / steps * 4 * Width + own / 2 * Width + n % mmas * 2 + own % 2;
      shared<Fragment>()[n * 32 + threadIdx.x % 32] = fragment(n / mmas % steps, [&](int k) { return load_b(column, k); });
    }
    __syncthreads();
  }

  template <int EpilogueWidth, typename Index, typename LoadA, typename Epilogue>
  static GC_INLINE void multiply(Index first_row, LoadA load_a, Epilogue epilogue) {
    const Index own_row = first_row + threadIdx.x % 32 / 4;
    Fragment a[steps][2 * Slabs];
    unrolled<steps * 2 * Slabs>([&](int n) {
      const int step = n / (2 * Slabs), y = n % (2 * Slabs);
      a[step][y] = fragment(step, [&](int k) { return load_a(own_row + 8 * y, k); });
    });
#pragma unroll 1
    for (int group = 0; group < groups; ++group) {
      float acc[Slabs][4 * mmas] = {};
      unrolled<steps * mmas>([&](int n) {
        const Fragment b = shared<Fragment>()[(group * steps * mmas + n) * 32 + threadIdx.x % 32];
        unrolled<Slabs * run / 4>([&](int m) {
          const int slab = m % Slabs, word = m / Slabs * 2;
          const Fragment &top = a[n / mmas][2 * slab], &bottom = a[n / mmas][2 * slab + 1];
          mma_sync<T>(acc[slab] + n % mmas * 4, {top[word], bottom[word], top[word + 1], bottom[word + 1]}, b[word], b[word + 1]);
        });
      });
      constexpr int vectors = Width / EpilogueWidth;
      start_all<2 * Slabs * vectors>(0, [&](unsigned n) {
        const int y = n / vectors, first = n % vectors * EpilogueWidth;
        Vector<float, EpilogueWidth> sums;
        unrolled<EpilogueWidth>([&](int i) { sums[i] = acc[y / 2][(first + i) / 2 * 4 + y % 2 * 2 + (first + i) % 2]; });
        const auto finish = epilogue(own_row + 8 * y, Index((4 * group + threadIdx.x % 4) * Width + first));
        return [=] { finish(sums); };
      })();
    }
  }
};

}  // namespace gc
