// Attention for a few queries, after Dao et al. (Flash-Decoding, 2023). Its rows would leave the card idle,
// so each block takes one split of the keys, and a second kernel merges the splits from first to last.
// The heads that share their keys are rows of one tile, so that those are read only once.
#pragma once

#include "attention/block.cuh"

namespace gc {

// Each row's splits, of which each has its o, and then its m and its l.
template <typename Acc, int Splits, int HeadDim>
struct Partials {
  static constexpr int pitch = HeadDim + 2;
  Acc* memory;

  GC_INLINE Acc* at(int64_t row, int split) const { return memory + (row * Splits + split) * pitch; }
};

// Whether the bias leaves any of a work tile's scores. It is far cheaper to read than the keys.
template <int BlockM, int SplitKeys, typename WorkTile, typename Softmax>
GC_INLINE bool sees_any_key(const WorkTile& work, const Softmax& softmax) {
  constexpr int width = mask_width<decltype(softmax.bias(0, 0, 0, 0))>;
#pragma unroll 1
  for (int query = work.first; query < minimum(work.first + BlockM, WorkTile::seqlen_q); ++query) {
    bool is_seen = false;
#pragma unroll 4
    for (int first = 0; first < SplitKeys; first += 32 * width) {
      const int key = minimum<int>(work.begin + first + threadIdx.x % 32 * width, WorkTile::seqlen_k - width);
      const auto terms = softmax.bias(work.batch, work.head, query, key);
      unrolled<width>([&](int i) { is_seen |= terms[i] != softmax.lowest; });
    }
    if (any_lane(is_seen)) return true;
  }
  return false;
}

template <int BlockM, int SplitKeys, typename Engine, typename WorkTile, typename Softmax, typename Dropout, int Splits, int HeadDim>
GC_INLINE void attend_to_split(Engine& engine, const WorkTile& work, const Softmax& softmax, const Dropout& dropout,
                               int64_t first_of_head, Partials<typename Engine::Acc, Splits, HeadDim> partials) {
  PartialAttention<typename Engine::Acc, Engine::head_dim> split;
  if (work.steps() > 0 && sees_any_key<BlockM, SplitKeys>(work, softmax)) {
    engine.begin_work(work);
    split = attend(engine, work, softmax, dropout, 0, SplitKeys > Engine::block_n ? work.steps() : 1);
  }
  unrolled<2>([&](int y) {
    const int query = work.first + 16 * engine.warp() + fragment_row(2 * y);
    if (query >= WorkTile::seqlen_q) return;
    auto* const own = partials.at(first_of_head + query, work.begin / SplitKeys);
    unrolled<Engine::head_dim / 4>([&](int x) {
      const int n = x / 2 * 4 + 2 * y + x % 2;
      if (fragment_column(n) < HeadDim) own[fragment_column(n)] = split.o[n];
    });
    if (threadIdx.x % 4 == 0) own[HeadDim] = split.row_max[y], own[HeadDim + 1] = split.row_sum[y];
  });
}

// One element of the output.
template <MaskedRows Policy, typename Acc, int Splits, int HeadDim>
GC_INLINE auto merge_splits(Partials<const Acc, Splits, HeadDim> partials, int64_t row, int column) {
  constexpr int most = 128 / sizeof(Acc), together = Splits < most ? Splits : most;  // splits whose loads travel at once
  Acc o = 0, row_max = -infinity, row_sum = 0;
#pragma unroll 1
  for (int first = 0; first < Splits; first += together) {
    Acc own[together][3];
    unrolled<together>([&](int n) {
      const Acc* const split = partials.at(row, minimum(first + n, Splits - 1));
      own[n][0] = split[column], own[n][1] = split[HeadDim], own[n][2] = split[HeadDim + 1];
    });
    unrolled<together>([&](int n) {
      if (Splits % together && first + n >= Splits) return;
      const SplitMerger<Acc> merge(row_max, own[n][1]);
      merge(o, own[n][0]), merge(row_sum, own[n][2]);
    });
  }
  const bool is_void = gives_zeros<Policy>(row_sum);
  return Policy == MaskedRows::Guarded && is_void ? 0 : o * (is_void ? 0 : 1 / row_sum);
}

}  // namespace gc
