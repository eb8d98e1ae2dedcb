// Dropout of attention's weights. A kernel draws its tile of the mask, or loads it as bits.
//
// Philox gives the draws of four neighbouring keys at once, and no lane holds four such. So each lane
// draws a run of keys as bits, and shuffles hand those to the lanes that need them.
#pragma once

#include "attention/attention.cuh"

namespace gc {

// `keep(offset)` gives an aligned vector of the flat mask, or one of its words of 32 bits.
// `gains(batch)` gives the factor of what is kept.
template <typename Index, typename Keep, typename Gains>
struct Dropout {
  Keep keep;
  Gains gains;

  static constexpr bool is_packed = is_same<decltype(keep(0)), Vector<int, 1>>;
  template <typename WorkTile> static constexpr bool loads_ahead = is_packed && WorkTile::seqlen_k % 32 == 0;

  GC_INLINE auto gain(int batch) const { return gains(batch)[0]; }

  // For a block that owns keys, whose bits lie in other cache lines at each step, and so are loaded a step
  // early: the words of a lane's two queries. Nothing uses them yet, so nothing waits for them.
  template <int BlockN, typename WorkTile>
  GC_INLINE Vector<int, 2> load_ahead(const WorkTile& work, int first_row, int step) const {
    Vector<int, 2> words = {};
    if constexpr (loads_ahead<WorkTile>) unrolled<2>([&](int y) {
      const Index offset = work.template offset_of_score<Index>(step, work.stream_first(step) + 2 * threadIdx.x % BlockN + y, first_row);
      words[y] = keep(minimum(offset, Index(WorkTile::scores - 1)) >> 5)[0];
    });
    return words;
  }

  // Returns the function that tells whether accumulator `n` of this step is kept.
  template <int BlockN, typename WorkTile>
  GC_INLINE auto draw(const WorkTile& work, int first_row, int step, Vector<int, 2> loaded = {}) const {
    const int lane = threadIdx.x % 32, first = work.stream_first(step);
    if constexpr (WorkTile::owns_keys) {
      // A lane draws the warp's 16 keys for two queries.
      const int query = first + 2 * lane % BlockN;
      const auto bits = [&](int y) -> uint32_t {
        if constexpr (loads_ahead<WorkTile>) return uint32_t(loaded[y]) >> first_row % 32 & 0xffff;
        else return run<16>(work, step, query + y, first_row);
      };
      const uint32_t drawn = bits(0) | bits(1) << 16;
      Vector<uint32_t, BlockN / 8> words;
      unrolled<BlockN / 8>([&](int x) { words[x] = shuffle(drawn, 4 * x + lane % 4) >> lane / 4; });
      return [=](int n) -> bool { return words[n / 4] >> (n % 2 * 16 + n / 2 % 2 * 8) & 1; };
    } else {
      // The four lanes that share two queries each draw a part of the keys.
      constexpr int keys = BlockN < 32 ? 8 : BlockN / 4, parts = BlockN / keys;
      Vector<uint32_t, 2 * parts> words;
      unrolled<2>([&](int y) {
        const uint32_t drawn = run<keys>(work, step, first_row + fragment_row(2 * y), first + lane % parts * keys);
        unrolled<parts>([&](int x) { words[2 * x + y] = shuffle(drawn, lane / 4 * 4 + x) >> lane % 4 * 2; });
      });
      return [=](int n) -> bool { return words[n / 4 * 8 / keys * 2 + n / 2 % 2] >> (n / 4 * 8 % keys + n % 2) & 1; };
    }
  }

 private:
  // A bit for each of `Count` keys. Those beyond the sequence are arbitrary.
  template <int Count, typename WorkTile>
  GC_INLINE uint32_t run(const WorkTile& work, int step, int query, int key) const {
    constexpr int width = is_packed ? 32 : mask_width<decltype(keep(0))>;
    constexpr bool is_aligned = WorkTile::seqlen_k % (width < Count ? width : Count) == 0, is_ragged = WorkTile::is_ragged_q || WorkTile::is_ragged_k;
    constexpr Index last = (WorkTile::scores - 1) / width * width;
    const Index offset = work.template offset_of_score<Index>(step, query, key), first = offset & -width;
    uint64_t bits = 0;
    unrolled<(Count + width - 1) / width + !is_aligned>([&](int x) {
      const Index at = is_ragged || !is_aligned ? minimum(first + x * width, last) : first + x * width;
      if constexpr (is_packed) {
        bits |= uint64_t(uint32_t(keep(at >> 5)[0])) << x * width;
      } else {
        const auto vector = keep(at);
        unrolled<width>([&](int i) { bits |= uint64_t(vector[i]) << (x * width + i); });
      }
    });
    return (is_aligned && width <= Count ? bits : bits >> (offset - first)) & ((1ull << Count) - 1);
  }
};

}  // namespace gc
