// A 3xTF32 GEMM by wgmma, whose operands need no preparation: the threads load any view, split it, and
// store the high and low parts in shared memory, K-major, while the step before is multiplied.
//
// Each of the two warpgroups has 64 x 64 sums. In a tile of that size they divide k (sliced-K).
#pragma once

#include "gemm/sliced_sums.cuh"
#include "pipeline.cuh"
#include "tf32.cuh"

namespace gc {

// An operand, as boxes of 64 rows of A or columns of B, by 32 of k. `load(mn, k)` gives a vector of it,
// with zeros outside. A thread has two chunks of each box, each of four along k.
template <int Width, Major Order, typename Load, typename Index>
struct BoxLoader {
  using Chunks = Vector<float, 4>[2];
  Load load;
  Index first;

  GC_INLINE void fetch(Chunks& chunks, int box_mn, Index box_k) const {
    constexpr bool is_k_major = Order == Major::K;
#pragma unroll
    for (int n = 0; n < 8; n += Width) {
      const int x = is_k_major ? n / 4 : n % 2, y = is_k_major ? n % 4 : n / 2;
      const auto vector = load(first + Index(box_mn + row(x)), box_k + Index(4 * chunk() + y));
      unrolled<Width>([&](int i) { chunks[x + i * !is_k_major][y + i * is_k_major] = vector[i]; });
    }
  }

  // Tensor cores ignore the bits below TF32's, so a number serves as its own high part.
  static GC_INLINE void store_parts(const Chunks& chunks, char* highs, char* lows) {
    unrolled<2>([&](int x) {
      Vector<float, 4> low;
      unrolled<4>([&](int i) { low[i] = bounded_low(chunks[x][i], truncated_high(chunks[x][i])); });
      const int offset = row(x) * 128 + (chunk() ^ row(x) % 8) * 16;  // the 128-byte swizzle
      store(reinterpret_cast<float*>(highs + offset), chunks[x]);
      store(reinterpret_cast<float*>(lows + offset), low);
    });
  }

 private:
  // Either way a warp loads whole cache lines, and eight neighbours store to different banks.
  static GC_INLINE unsigned row(int x) {
    const unsigned t = threadIdx.x;
    return Order == Major::K ? t / 8 + 32 * x : t % 4 * 2 + t / 8 % 8 * 8 + x;
  }

  static GC_INLINE unsigned chunk() { return Order == Major::K ? threadIdx.x % 8 : threadIdx.x / 4 % 2 + threadIdx.x / 64 * 2; }
};

template <int BlockM, int BlockN>
class DirectWgmmaGemm : public SlicedSums<BlockM, BlockN, 128 * 64 / (BlockM * BlockN)> {
  static constexpr int k_slices = 128 * 64 / (BlockM * BlockN), block_k = 32 * k_slices;
  static constexpr int a_boxes = BlockM / 64 * k_slices, b_boxes = BlockN / 64 * k_slices;
  static constexpr int plane_bytes = (a_boxes + b_boxes) * box_bytes;
  using Fetched = Vector<float, 4>[a_boxes + b_boxes][2];

 public:
  static constexpr int shared_bytes = 2 * 2 * plane_bytes;  // two stages of two planes, and afterwards the sums

  template <int Width, Major Order, typename Load, typename Index>
  static GC_INLINE auto a(Load load, Index first_row) { return BoxLoader<Width, Order, Load, Index>{load, first_row}; }

  template <int Width, Major Order, typename Load, typename Index>
  static GC_INLINE auto b(Load load, Index first_column) { return BoxLoader<Width, Order, Load, Index>{load, first_column}; }

  // Two steps' operands are on their way to the registers at any time.
  template <typename A, typename B, typename Index>
  static GC_INLINE void mainloop(int number, const A& a, const B& b, Index first, Index end) {
    float acc[32] = {}, highs[32] = {}, corrections[32] = {};
    Fetched fetched[2];
    const auto fetch = [&](Fetched& boxes, Index k) GC_ALWAYS {
      if (k >= end) return;
      unrolled<a_boxes>([&](int n) { a.fetch(boxes[n], n / k_slices * 64, k + n % k_slices * 32); });
      unrolled<b_boxes>([&](int n) { b.fetch(boxes[a_boxes + n], n / k_slices * 64, k + n % k_slices * 32); });
    };
    const auto add_highs = [&]() GC_ALWAYS {
      wgmma_wait<0>();
      fence_operand(highs), fence_operand(corrections);
      unrolled<32>([&](int n) { acc[n] += highs[n]; });
    };
    const auto step = [&](int stage, Index k) GC_ALWAYS {
      unrolled<a_boxes>([&](int n) { A::store_parts(fetched[stage][n], box(stage, 0, n), box(stage, 1, n)); });
      unrolled<b_boxes>([&](int n) { B::store_parts(fetched[stage][a_boxes + n], box(stage, 0, a_boxes + n), box(stage, 1, a_boxes + n)); });
      fence_proxy_async();
      fetch(fetched[stage], k + 2 * block_k);
      add_highs();
      __syncthreads();  // this stage is full, and the other is free
      wgmma_fence();
      multiply(highs, stage, 0, 0, false);
      multiply(corrections, stage, 0, 1, true);
      multiply(corrections, stage, 1, 0, true);
      wgmma_commit();
    };
    fetch(fetched[0], first), fetch(fetched[1], first + block_k);
#pragma unroll 1
    for (Index k = first; k < end; k += 2 * block_k) {
      step(0, k);
      if (k + block_k < end) step(1, k + block_k);
    }
    add_highs();
    __syncthreads();  // the sums take the place of the stages
    const int warpgroup = threadIdx.x / 128, lane = threadIdx.x % 32;
    const int row = warpgroup * (BlockM - 64) + threadIdx.x / 32 % 4 * 16 + lane / 4, column = warpgroup * (BlockN - 64) + lane % 4 * 2;
    unrolled<16>([&](int pair) {
      Vector<float, 2> sums;
      unrolled<2>([&](int i) { sums[i] = add_correction(acc[2 * pair + i], corrections[2 * pair + i]); });
      store(DirectWgmmaGemm::sum_at(number, warpgroup % k_slices, row + pair % 2 * 8, column + pair / 2 * 8), sums);
    });
  }

 private:
  static GC_INLINE char* box(int stage, int plane, int n) { return shared<char>() + (2 * stage + plane) * plane_bytes + n * box_bytes; }

  static GC_INLINE void multiply(float (&sums)[32], int stage, int plane_a, int plane_b, bool accumulates) {
    const int warpgroup = uniform_warp() / 4;
    const char *const a = box(stage, plane_a, warpgroup % a_boxes), *const b = box(stage, plane_b, a_boxes + warpgroup % b_boxes);
    unrolled<4>([&](int n) { wgmma_ss<float, false, false>(sums, smem_descriptor(a + 32 * n), smem_descriptor(b + 32 * n), accumulates || n > 0); });
  }
};

}  // namespace gc
