// Sorting ids, and adding up the rows of equal ones. No atomics are used, so the order is fixed.
#pragma once

#include "math.cuh"
#include "vector.cuh"

namespace gc {

// Where the key at `at` belongs, once `Ways` ordered runs are one: the keys are distinct, so that
// is the count of those below it. The searches have no branches, so that their loads overlap.
template <int64_t Run, int Ways, typename Key, typename Index>
GC_INLINE Index merged_place(Key key, Index at, Index count) {
  const Index first = at - at % Index(Run * Ways), own_way = (at - first) / Index(Run);
  const int64_t own = key(at);
  const auto start = [&](int way) { return first + (way + (way >= own_way)) * Index(Run); };
  const auto is_below = [&](Index other) { return (key(minimum(other, count - 1)) < own) & (other < count); };
  Index below[Ways - 1] = {};
#pragma unroll
  for (Index left = Run; left > 1; left -= left / 2) {
#pragma unroll
    for (int way = 0; way < Ways - 1; ++way) below[way] += is_below(start(way) + below[way] + left / 2 - 1) * (left / 2);
  }
  Index place = first + at % Index(Run);
#pragma unroll
  for (int way = 0; way < Ways - 1; ++way) place += below[way] + is_below(start(way) + below[way]);
  return place;
}

template <int64_t Run, int Ways, int64_t Count, typename Key, typename Index>
GC_INLINE void merge(int64_t* sorted, Key key, Index at) {
  if (at < Count) sorted[merged_place<Run, Ways>([&](Index n) { return key(n)[0]; }, at, Index(Count))] = key(at)[0];
}

// Merges pairs of runs, back and forth between two arrays. Returns the one that ends up sorted.
template <int Span, int Run = 1>
GC_INLINE const int64_t* sort_shared(int64_t* from, int64_t* to, int count) {
  __syncthreads();
  if constexpr (Run >= Span) {
    return from;
  } else {
    int places[(Span + 255) / 256];
#pragma unroll
    for (int n = 0; n < Span; n += 256) {
      places[n / 256] = merged_place<Run, 2>([=](int at) { return from[at]; }, minimum<int>(n + threadIdx.x, count - 1), count);
    }
#pragma unroll
    for (int n = 0; n < Span; n += 256) {
      if (n + threadIdx.x < count) to[places[n / 256]] = from[n + threadIdx.x];
    }
    return sort_shared<Span, 2 * Run>(to, from, count);
  }
}

template <int Span, int64_t Count, typename Key, typename Index>
GC_INLINE void sort_tile(int64_t* sorted, Key key, Index tile) {
  const int count = Count % Span ? minimum<Index>(Count - tile * Span, Span) : Span;
  int64_t* const keys = shared<int64_t>();
#pragma unroll
  for (int n = 0; n < Span; n += 256) {
    if (n + threadIdx.x < count) keys[n + threadIdx.x] = key(tile * Span + n + threadIdx.x)[0];
  }
  const int64_t* const ordered = sort_shared<Span>(keys, keys + Span, count);
  for (int n = threadIdx.x; n < count; n += 256) sorted[tile * Span + n] = ordered[n];
  __syncthreads();  // the next tile uses the same memory
}

// Ordered keys: an id above `Shift` bits, and the position of its row below.
template <int64_t Count, int Shift, int64_t Chunk>
struct Runs {
  const int64_t* keys;

  // Of the run that begins at `entry`, if one does. Past its own chunk, `chunk` gives the totals.
  template <typename Index, typename Row, typename OfChunk>
  GC_INLINE auto total(Index entry, Row row, OfChunk chunk) const {
    const bool is_first = !continues(entry), goes_on = continues(entry + 1);
    auto sums = row(position(entry));
    if (!is_first) sums = {};
    if (is_first && goes_on) {
      const Index end = end_of(entry, Index(Count)), next = entry / Index(Chunk) + 1;
      add_up(sums, entry + 1, minimum(end, Index(next * Chunk)), [&](Index n) { return row(position(n)); });
      add_up(sums, next, Index((end - 1) / Chunk + 1), chunk);
    }
    return sums;
  }

  // Of the chunk's first run, if that began earlier.
  template <typename Index, typename Row>
  GC_INLINE auto chunk_total(Index chunk, Row row) const {
    const Index first = chunk * Chunk;
    decltype(row(first)) sums = {};
    if (continues(first)) {
      sums = row(position(first));
      const Index end = end_of(first, minimum(Index(first + Chunk), Index(Count)));
      add_up(sums, first + 1, end, [&](Index n) { return row(position(n)); });
    }
    return sums;
  }

  template <typename Index>
  GC_INLINE Index position(Index entry) const { return keys[entry] & (int64_t(1) << Shift) - 1; }

  template <typename Index>
  GC_INLINE bool are_alike(Index a, Index b) const { return (keys[a] ^ keys[b]) >> Shift == 0; }

  template <typename Index>
  GC_INLINE bool continues(Index entry) const {
    return entry > 0 && entry < Count && are_alike(entry - 1, entry);
  }

  // Most runs are short, so the steps grow before they shrink.
  template <typename Index>
  GC_INLINE Index end_of(Index last, Index limit) const {
    Index step = 1;
    for (; last + step < limit && are_alike(last, last + step); step *= 2) last += step;
    while (step /= 2) last += last + step < limit && are_alike(last, last + step) ? step : 0;
    return last + 1;
  }

  // In order, but with eight terms on their way at a time.
  template <typename T, int Width, typename Index, typename Term>
  static GC_INLINE void add_up(Vector<T, Width>& sums, Index first, Index end, Term term) {
#pragma unroll 1
    for (; first < end; first += 8) {
      Vector<T, Width> terms[8];
#pragma unroll
      for (int n = 0; n < 8; ++n) terms[n] = term(minimum(first + n, end - 1));
#pragma unroll
      for (int n = 0; n < 8 * Width; ++n) {
        if (first + n / Width < end) sums[n % Width] = add(sums[n % Width], terms[n / Width][n % Width]);
      }
    }
  }
};

}  // namespace gc
