// The two kernels of a radix sort's pass over a long list. A block has a `Chunk` of it, tile by tile.
#pragma once

#include "sort/ranking.cuh"

namespace gc {

template <int64_t Count, int64_t Chunk, typename Index, typename Visit>
GC_INLINE void for_tiles_of(Index chunk, Visit visit) {
  const Index end = minimum<int64_t>((chunk + 1) * Chunk, Count);
#pragma unroll 1
  for (Index first = chunk * Chunk; first < end; first += tile_keys) {
    visit(first, Count % tile_keys ? int(minimum<Index>(end - first, tile_keys)) : tile_keys);
  }
}

// `counts` has a row for each digit, and a column for each chunk.
template <int Shift, int64_t Count, int64_t Chunk, typename Key, typename Index>
GC_INLINE void count_digits(int* counts, Key key, Index chunk) {
  int* const ours = shared<int>();
  ours[threadIdx.x] = 0;
  __syncthreads();
  for_tiles_of<Count, Chunk>(chunk, [&](Index first, int count) GC_ALWAYS {
    TileKeys<tile_keys / 256> tile;
    tile.load(key, first, count);
#pragma unroll
    for (int n = 0; n < tile_keys / 256; ++n) {
      if (tile.place(n) < count) increment_shared(&ours[digit_of(tile.own[n], Shift)]);
    }
  });
  __syncthreads();
  counts[threadIdx.x * ((Count + Chunk - 1) / Chunk) + chunk] = ours[threadIdx.x];
  __syncthreads();  // the next tile uses the same memory
}

// `totals` has the running totals of those rows. A tile goes through shared memory, so that neighbouring
// threads write neighbouring keys.
template <int Shift, int64_t Count, int64_t Chunk, typename Key, typename Index>
GC_INLINE void radix_pass(int64_t* sorted, Key key, const int* totals, Index chunk) {
  constexpr int chunks = (Count + Chunk - 1) / Chunk, per_thread = tile_keys / 256;
  auto& ranking = *shared<DigitRanking<per_thread>>();
  const int* const row = totals + threadIdx.x * chunks;
  int all;
  int next = block_exclusive_scan(row[chunks - 1], ranking.of_warps, all) + (chunk ? row[chunk - 1] : 0);
  for_tiles_of<Count, Chunk>(chunk, [&](Index first, int count) GC_ALWAYS {
    TileKeys<per_thread> tile;
    tile.load(key, first, count);
    const auto run = ranking.arrange(tile, Shift);
    ranking.shifts[threadIdx.x] = next - run.start;
    next += run.length;
    __syncthreads();
#pragma unroll
    for (int at = threadIdx.x % 256, n = 0; n < per_thread; ++n, at += 256) {
      const int64_t moved = ranking.keys[at];
      if (at < count) sorted[ranking.shifts[digit_of(moved, Shift)] + at] = moved;
    }
  });
  __syncthreads();
}

}  // namespace gc
