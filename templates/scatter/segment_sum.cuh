// A segment sum: adding up the rows of equal ids, once those are sorted. Without atomics, the order is fixed.
#pragma once

#include "math.cuh"
#include "vector.cuh"

namespace gc {

// The sorted keys each have an id above `Shift` bits, and the position of its row below. A segment is
// the entries of one id. So that no thread adds up a long one alone, an earlier kernel sums each `Chunk`.
template <int64_t Count, int Shift, int64_t Chunk, typename Combine>
struct SegmentSum {
  const int64_t* keys;
  Combine combine;  // an addition, or what takes its place

  // The sum of the segment that begins at `entry`, or zero if none does. Past its own chunk, `chunk` gives the sums.
  template <typename Index, typename Row, typename ChunkSum>
  GC_INLINE auto sum(Index entry, Row row, ChunkSum chunk) const {
    const bool is_first = !continues(entry), goes_on = continues(entry + 1);
    auto sums = row(position(entry));
    if (!is_first) sums = {};
    if (is_first && goes_on) {
      const Index end = segment_end(entry, Index(Count)), next = entry / Index(Chunk) + 1;
      add_up(sums, entry + 1, minimum(end, Index(next * Chunk)), [&](Index n) { return row(position(n)); });
      add_up(sums, next, Index((end - 1) / Chunk + 1), chunk);
    }
    return sums;
  }

  // The same sum, of a segment whose entries are known. It may have none.
  template <typename Index, typename T, typename Row, typename ChunkSum>
  GC_INLINE auto sum_between(Index first, Index end, T identity, Row row, ChunkSum chunk) const {
    auto sums = decltype(row(first))::of(identity);
    const Index next = first / Index(Chunk) + 1;
    add_up(sums, first, minimum(end, Index(next * Chunk)), [&](Index n) { return row(position(n)); });
    add_up(sums, next, Index((end - 1) / Chunk + 1), chunk);
    return sums;
  }

  // The sum of the chunk's share of a segment that began earlier, or zero if none did.
  template <typename Index, typename Row>
  GC_INLINE auto chunk_sum(Index chunk, Row row) const {
    const Index first = chunk * Chunk;
    decltype(row(first)) sums = {};
    if (continues(first)) {
      sums = row(position(first));
      const Index end = segment_end(first, minimum(Index(first + Chunk), Index(Count)));
      add_up(sums, first + 1, end, [&](Index n) { return row(position(n)); });
    }
    return sums;
  }

  template <typename Index>
  GC_INLINE Index position(Index entry) const { return keys[entry] & (int64_t(1) << Shift) - 1; }

  template <typename Index>
  GC_INLINE bool have_same_id(Index a, Index b) const { return (keys[a] ^ keys[b]) >> Shift == 0; }

  template <typename Index>
  GC_INLINE bool continues(Index entry) const {
    return entry > 0 && entry < Count && have_same_id(entry - 1, entry);
  }

  // A galloping search: most segments are short, so the steps grow before they shrink.
  template <typename Index>
  GC_INLINE Index segment_end(Index last, Index limit) const {
    Index step = 1;
    for (; last + step < limit && have_same_id(last, last + step); step *= 2) last += step;
    while (step /= 2) last += last + step < limit && have_same_id(last, last + step) ? step : 0;
    return last + 1;
  }

  // Adds the terms in order, but with eight on their way at a time.
  template <typename T, int Width, typename Index, typename Term>
  GC_INLINE void add_up(Vector<T, Width>& sums, Index first, Index end, Term term) const {
#pragma unroll 1
    for (; first < end; first += 8) {
      Vector<T, Width> terms[8];
#pragma unroll
      for (int n = 0; n < 8; ++n) terms[n] = term(minimum(first + n, end - 1));
#pragma unroll
      for (int n = 0; n < 8 * Width; ++n) {
        if (first + n / Width < end) sums[n % Width] = combine(sums[n % Width], terms[n / Width][n % Width]);
      }
    }
  }
};

}  // namespace gc
