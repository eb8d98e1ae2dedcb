// What all the matrix products share.
#pragma once

#include "vector.cuh"

namespace gc {

// How the adjacent elements of an operand run.
enum Direction { along_k, across_k };

// Sixteen bytes of an operand that is gathered. They are zero unless they are inside.
struct Source {
  const void* address;
  bool is_inside;
};

template <typename Index>
struct Place {
  Index down, across;
};

// Tiles are numbered down the columns of a band of rows, so that those which are computed at the
// same time cover a square, and find each other's operands in the cache.
template <int64_t Down, int64_t Across, typename Index>
GC_INLINE Place<Index> place_in_bands(Index tile) {
  constexpr Index band = Down < 16 ? Down : 16, last = Down % band ? Down % band : band;
  const Index first = tile / Index(band * Across) * band, within = tile - first * Index(Across);
  if (first + band > Down) return {first + within % last, within / last};
  return {first + within % band, within / band};
}

// `start(n)` makes a visit's loads and returns the rest of it. The compiler would keep each load
// behind the store before it, so `Overlap` visits are started before any is finished.
template <int Overlap, typename Start, typename... Rests>
GC_INLINE void visit_together(unsigned first, Start start, Rests... rests) {
  if constexpr (Overlap > 0) visit_together<Overlap - 1>(first + 1, start, rests..., start(first));
  else (rests(), ...);
}

template <int Count, int Overlap, typename Start>
GC_INLINE void visit_all(Start start) {
  constexpr int together = Count % Overlap ? Count & -Count : Overlap;
#pragma unroll (together > 1 ? 1 : 4)
  for (unsigned first = 0; first < Count; first += together) visit_together<together>(first, start);
}

constexpr int strip_bytes = 16 * 256;

// Runs the `epilogue` on each vector of a warp's 16 x Columns sums, rounded to Result. Tensor cores leave
// a thread pairs of neighbours from two rows, so the sums cross the warp's own `strip` of shared
// memory, and the epilogue's accesses are coalesced.
template <typename Result, int Width, int Columns, int Overlap, typename Epilogue, typename Index>
GC_INLINE void deliver_strip(const Wide<Result> (&sums)[Columns / 2], void* strip, Epilogue epilogue,
                             Index first_row, Index first_column) {
  constexpr int widest = strip_bytes / 16 / sizeof(Result), even = Columns & -Columns;
  constexpr int span = even < widest ? even : widest, shuffled = span < 64 ? span / 8 : 8;
  const unsigned lane = threadIdx.x % 32;
  const auto at = [&](unsigned row, unsigned column) {
    // Groups of eight trade places within a row, which spreads a column over the banks.
    return static_cast<Result*>(strip) + row * span + (column ^ row % shuffled * 8);
  };
#pragma unroll
  for (int first = 0; first < Columns; first += span) {
#pragma unroll
    for (int pair = 0; pair < span / 4; ++pair) {
      const int n = first / 2 + 2 * pair;
      store(at(lane / 4 + pair % 2 * 8, pair / 2 * 8 + lane % 4 * 2),
            Vector<Wide<Result>, 2>{{sums[n], sums[n + 1]}});
    }
    __syncwarp();
    visit_all<span / (2 * Width), Overlap>([&](unsigned step) {
      const unsigned n = (step * 32 + lane) * Width, row = n / span, column = n % span;
      const auto finish = epilogue(first_row + Index(row), first_column + Index(first + column));
      return [=] { finish(load<Width>(at(row, column))); };
    });
    __syncwarp();
  }
}

}  // namespace gc
