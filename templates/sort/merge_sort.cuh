// A merge sort of distinct 64-bit keys. The first round sorts a tile in each block's shared memory,
// and each later one merges `Ways` sorted runs, with a thread to each key.
#pragma once

#include "math.cuh"
#include "vector.cuh"

namespace gc {

// The rank of the key at `at`, once `Ways` sorted runs are one: the keys are distinct, so that is the
// count of those below it. The binary searches have no branches, so that their loads overlap.
template <int64_t Run, int Ways, typename Key, typename Index>
GC_INLINE Index merged_rank(Key key, Index at, Index count) {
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
  Index rank = first + at % Index(Run);
#pragma unroll
  for (int way = 0; way < Ways - 1; ++way) rank += below[way] + is_below(start(way) + below[way]);
  return rank;
}

template <int64_t Run, int Ways, int64_t Count, typename Key, typename Index>
GC_INLINE void merge_runs(int64_t* sorted, Key key, Index at) {
  if (at < Count) sorted[merged_rank<Run, Ways>([&](Index n) { return key(n)[0]; }, at, Index(Count))] = key(at)[0];
}

// Merges pairs of runs, back and forth between two arrays. Returns the one that ends up sorted. A thread's
// searches run side by side. Their steps stay a loop, which unrolled would take seconds to compile.
template <int Span>
GC_INLINE const int64_t* sort_shared(int64_t* from, int64_t* to, int count) {
  constexpr int per_thread = (Span + 255) / 256;
  const auto at = [=](int n) { return minimum<int>(n * 256 + threadIdx.x, count - 1); };
#pragma unroll 1
  for (int run = 1; run < Span; run *= 2) {
    __syncthreads();
    int64_t own[per_thread] = {};
    int below[per_thread] = {};
    const auto is_below = [&](int n, int ahead) {
      const int other = ((at(n) ^ run) & -run) + below[n] + ahead;
      return (from[minimum(other, count - 1)] < own[n]) & (other < count);
    };
#pragma unroll
    for (int n = 0; n < per_thread; ++n) own[n] = from[at(n)];
#pragma unroll 1
    for (int half = run / 2; half > 0; half /= 2) {
#pragma unroll
      for (int n = 0; n < per_thread; ++n) below[n] += is_below(n, half - 1) * half;
    }
#pragma unroll
    for (int n = 0; n < per_thread; ++n) below[n] += is_below(n, 0);
#pragma unroll
    for (int n = 0; n < per_thread; ++n) {
      if (n * 256 + threadIdx.x < count) to[(at(n) & ~run) + below[n]] = own[n];
    }
    int64_t* const merged = to;
    to = from, from = merged;
  }
  __syncthreads();
  return from;
}

template <int Span>
constexpr int block_sort_shared_bytes = 2 * Span * sizeof(int64_t);  // the two arrays of `sort_shared`

template <int Span, int64_t Count, typename Key, typename Index>
GC_INLINE void block_sort(int64_t* sorted, Key key, Index tile) {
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

}  // namespace gc
