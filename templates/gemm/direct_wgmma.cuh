// A 3xTF32 GEMM by wgmma, whose operands need no preparation. Four producer warps load any view, split
// it, and store the high and low parts in a pipeline's stages, K-major. The other warpgroup multiplies.
//
// Each producer takes whole boxes, in turn with the others, so one's loads travel while another stores.
// The consumers fill one box each before they start, which shortens a GEMM of a few steps.
#pragma once

#include "gemm/sliced_sums.cuh"
#include "pipeline.cuh"
#include "tf32.cuh"

namespace gc {

// An operand, as boxes of 64 rows of A or columns of B, by 32 of k. `load(mn, k)` gives a vector of it,
// with zeros outside. A warp loads whole cache lines, and stores chunks of four along k to distinct banks.
// For both to hold of an MN-major operand, row 16 j + i of its box is row or column 4 i + j.
template <int Width, Major Order, typename Load, typename Index>
struct BoxLoader {
  static constexpr bool is_k_major = Order == Major::K;
  using Chunks = Vector<float, 4>[16];
  Load load;
  Index first;

  static GC_INLINE int position(int row) { return is_k_major ? row : row / 64 * 64 + row % 16 * 4 + row / 16 % 4; }

  GC_INLINE void fetch(Chunks& chunks, int box_mn, Index box_k) const {
    unrolled<64 / Width>([&](int vector) {
      const int n = vector * Width, x = is_k_major ? n / 4 : n / 16 * 4 + n % 4, y = is_k_major ? n % 4 : n / 4 % 4;
      const int mn = is_k_major ? row(x) : threadIdx.x % 16 * 4 + x % 4;
      const auto values = load(first + Index(box_mn + mn), box_k + Index(4 * chunk(x) + y));
      unrolled<Width>([&](int i) { chunks[x + i * !is_k_major][y + i * is_k_major] = values[i]; });
    });
  }

  // Tensor cores ignore the bits below TF32's, so a number serves as its own high part.
  static GC_INLINE void store_parts(const Chunks& chunks, char* highs, char* lows) {
    unrolled<16>([&](int x) {
      Vector<float, 4> low;
      unrolled<4>([&](int i) { low[i] = bounded_low(chunks[x][i], truncated_high(chunks[x][i])); });
      const int offset = row(x) * 128 + (chunk(x) ^ row(x) % 8) * 16;  // the 128-byte swizzle
      store(reinterpret_cast<float*>(highs + offset), chunks[x]);
      store(reinterpret_cast<float*>(lows + offset), low);
    });
  }

 private:
  static GC_INLINE unsigned row(int x) { return is_k_major ? 4 * x + threadIdx.x % 32 / 8 : x % 4 * 16 + threadIdx.x % 16; }
  static GC_INLINE unsigned chunk(int x) { return is_k_major ? threadIdx.x % 8 : x / 4 * 2 + threadIdx.x % 32 / 16; }
};

template <int BlockN, int Stages>
class DirectWgmmaGemm : public SlicedSums<64, BlockN, 1> {
  using Sums = SlicedSums<64, BlockN, 1>;
  static constexpr int boxes = 1 + BlockN / 64;  // in each plane of a stage: A's, and then B's
  static_assert(Stages * boxes >= 8);
  static constexpr int barriers_offset = Stages * 2 * boxes * box_bytes;

 public:
  static constexpr int shared_bytes = barriers_offset + 2 * Stages * sizeof(Mbarrier);  // the sums replace the stages

  template <int Width, Major Order, typename Load, typename Index>
  static GC_INLINE auto a(Load load, Index first_row) { return BoxLoader<Width, Order, Load, Index>{load, first_row}; }

  template <int Width, Major Order, typename Load, typename Index>
  static GC_INLINE auto b(Load load, Index first_column) { return BoxLoader<Width, Order, Load, Index>{load, first_column}; }

  template <typename A, typename B, typename Index>
  static GC_INLINE void mainloop(int, const A& a, const B& b, Index first, Index end) {
    if (threadIdx.x < Stages) mbarrier_init(full(threadIdx.x), 32 * boxes), mbarrier_init(empty(threadIdx.x), 4);
    __syncthreads();
    const unsigned steps = (end - first + 31) / 32;
    produce(a, b, first, steps);
    if (uniform_warp() >= 4) consume<A, B>(steps);
  }

  template <typename Finish>
  static GC_INLINE void run_epilogue(Finish finish) {
    Sums::run_epilogue([&] {
      if (threadIdx.x < 2 * Stages) mbarrier_invalidate(full(threadIdx.x));
      finish();
    });
  }

 private:
  static GC_INLINE char* box(int stage, int plane, int n) { return shared<char>() + ((2 * stage + plane) * boxes + n) * box_bytes; }
  static GC_INLINE Mbarrier* full(int stage) { return reinterpret_cast<Mbarrier*>(shared<char>() + barriers_offset) + stage; }
  static GC_INLINE Mbarrier* empty(int stage) { return full(Stages + stage); }

  template <typename A, typename B, typename Index>
  static GC_INLINE void produce(const A& a, const B& b, Index first, unsigned steps) {
#pragma unroll 1
    for (unsigned turn = uniform_warp(); turn < steps * boxes; turn += turn < 8 ? 8 : 4) {
      const unsigned step = turn / boxes, n = turn % boxes, stage = step % Stages;
      const auto fill = [&](const auto& operand, int mn) GC_ALWAYS {
        Vector<float, 4> chunks[16];
        operand.fetch(chunks, mn, first + Index(32 * step));
        mbarrier_wait(empty(stage), step / Stages % 2 ^ 1);
        operand.store_parts(chunks, box(stage, 0, n), box(stage, 1, n));
      };
      if (n == 0) fill(a, 0);
      else fill(b, 64 * (n - 1));
      mbarrier_arrive(full(stage));
      if (uniform_warp() >= 4) return;
    }
  }

  template <typename A, typename B>
  static GC_INLINE void consume(unsigned steps) {
    float acc[BlockN / 2] = {}, highs[BlockN / 2], corrections[BlockN / 2];
    const auto release = [](int stage) { if (threadIdx.x % 32 == 0) mbarrier_arrive(empty(stage)); };
    PipelineState<Stages> at;
#pragma unroll 1
    for (unsigned step = 0; step < steps; ++step) {
      const int last_stage = at.stage;
      at.advance();
      mbarrier_wait(full(at.stage), at.phase);
      fence_proxy_async();
      wgmma_fence();
      multiply(highs, at.stage, 0, 0, false);
      wgmma_commit();
      multiply(corrections, at.stage, 0, 1, step > 0);
      multiply(corrections, at.stage, 1, 0, true);
      wgmma_commit();
      wgmma_wait<1>();
      if (step > 0) release(last_stage);
      fence_operand(highs);
      unrolled<BlockN / 2>([&](int n) { acc[n] += highs[n]; });
    }
    wgmma_wait<0>();
    fence_operand(corrections);
    release(at.stage);
    unrolled<BlockN / 2>([&](int n) { acc[n] = add_correction(acc[n], corrections[n]); });
    mbarrier_wait(empty(at.stage), at.phase);  // no warp reads the stages any more
    store_sums<A, B>(acc);
  }

  static GC_INLINE void multiply(float (&sums)[BlockN / 2], int stage, int plane_a, int plane_b, bool accumulates) {
    const char *const a = box(stage, plane_a, 0), *const b = box(stage, plane_b, 1);
    unrolled<4>([&](int n) { wgmma_ss<float, false, false>(sums, smem_descriptor(a + 32 * n), smem_descriptor(b + 32 * n), accumulates || n > 0); });
  }

  // Of each eight columns a thread has two, in two rows. Those of an MN-major B make vectors of four.
  template <typename A, typename B>
  static GC_INLINE void store_sums(const float (&acc)[BlockN / 2]) {
    constexpr int width = B::is_k_major ? 2 : 4, apart = B::is_k_major ? 1 : 8;  // in `acc`
    const int lane = threadIdx.x % 32, row = threadIdx.x / 32 % 4 * 16 + lane / 4;
    unrolled<BlockN / 2>([&](int n) {
      if (n / apart % width) return;
      Vector<float, width> sums;
      unrolled<width>([&](int i) { sums[i] = acc[n + i * apart]; });
      store(Sums::sum_at(0, 0, A::position(row + n / 2 % 2 * 8), B::position(n / 4 * 8 + lane % 4 * 2 + n % 2)), sums);
    });
  }
};

}  // namespace gc
