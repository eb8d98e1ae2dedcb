// Sorts of distinct 64-bit keys within one block.
#pragma once

#include "sort/ranking.cuh"

namespace gc {

GC_INLINE int count_below(int64_t key, const int64_t* others, int count) {
  int below = 0;
#pragma unroll 8
  for (int n = 0; n < count; ++n) below += others[n] < key;
  return below;
}

// Short lists lie side by side in the block, with a thread to each key.
template <int Count, typename Key>
GC_INLINE void counting_sort(int64_t* sorted, Key key, bool has_key) {
  int64_t* const keys = shared<int64_t>() + threadIdx.x / Count * Count;
  const int at = threadIdx.x % Count;
  if (has_key) keys[at] = key(at)[0];
  __syncthreads();
  if (has_key) sorted[count_below(keys[at], keys, Count)] = keys[at];
  __syncthreads();  // the next tile uses the same memory
}

template <int Count, int Bits, typename Key>
GC_INLINE void tile_radix_sort(int64_t* sorted, Key key) {
  constexpr int per_thread = (Count + 255) / 256;
  auto& ranking = *shared<DigitRanking<per_thread>>();
  TileKeys<per_thread> tile;
  tile.load(key, 0, Count);
#pragma unroll 1
  for (int shift = 0; shift < Bits; shift += 8) {
    ranking.arrange(tile, shift);
    __syncthreads();
#pragma unroll
    for (int n = 0; n < per_thread; ++n) tile.own[n] = ranking.keys[tile.place(n)];
  }
#pragma unroll
  for (int n = 0; n < per_thread; ++n) {
    if (tile.place(n) < Count) sorted[tile.place(n)] = tile.own[n];
  }
  __syncthreads();
}

template <int PerThread, int Keep>
struct Selection {
  int64_t least[256], threshold, candidates[Keep * PerThread];
  int of_warps[sort_warps];
};

// Writes a tile's least keys in order. If k threads each have a key up to some threshold, then the least k
// are among those threads' keys up to it, which are seldom many more than k.
template <int64_t Count, int Keep, typename Key, typename Index>
GC_INLINE void select_least(int64_t* sorted, Key key, Index tile) {
  constexpr int per_thread = Count < tile_keys ? (Count + 255) / 256 : tile_keys / 256;
  auto& selection = *shared<Selection<per_thread, Keep>>();
  const int count = minimum<Index>(Count - tile * tile_keys, tile_keys), keep = minimum(count, Keep);
  int64_t own[per_thread], least = no_key;
#pragma unroll
  for (int n = 0; n < per_thread; ++n) {
    const int at = n * 256 + threadIdx.x;
    const int64_t nearest = key(tile * tile_keys + minimum(at, count - 1))[0];
    own[n] = at < count ? nearest : no_key;
    least = minimum(least, own[n]);
  }
  selection.least[threadIdx.x] = least;
  __syncthreads();
  if (count_below(least, selection.least, 256) == keep - 1) selection.threshold = least;
  __syncthreads();

  const int64_t threshold = selection.threshold;
  int found = 0, candidates;
#pragma unroll
  for (int n = 0; n < per_thread; ++n) found += own[n] <= threshold;
  int next = block_exclusive_scan(found, selection.of_warps, candidates);
#pragma unroll
  for (int n = 0; n < per_thread; ++n) {
    if (own[n] <= threshold) selection.candidates[next++] = own[n];
  }
  __syncthreads();
  for (int at = threadIdx.x; at < candidates; at += 256) {
    const int rank = count_below(selection.candidates[at], selection.candidates, candidates);
    if (rank < keep) sorted[tile * Keep + rank] = selection.candidates[at];
  }
  __syncthreads();
}

}  // namespace gc
