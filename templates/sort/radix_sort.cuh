// The two kernels of a radix sort's pass over a long list, of which a block has one tile.
#pragma once

#include "sort/ranking.cuh"

namespace gc {

template <int64_t Count, typename Index>
GC_INLINE int keys_in(Index tile) {
  return Count % tile_keys ? minimum<Index>(Count - tile * tile_keys, tile_keys) : tile_keys;
}

template <int Shift, int64_t Count, typename Key, typename Index>
GC_INLINE void count_digits(int* counts, Key key, Index tile) {
  int* const ours = shared<int>();
  TileKeys<tile_keys / 256> keys;
  keys.load(key, tile * tile_keys, keys_in<Count>(tile));
  ours[threadIdx.x] = 0;
  __syncthreads();
#pragma unroll
  for (int n = 0; n < tile_keys / 256; ++n) {
    if (keys.place(n) < keys_in<Count>(tile)) increment_shared(&ours[digit_of(keys.own[n], Shift)]);
  }
  __syncthreads();
  counts[threadIdx.x] = ours[threadIdx.x];
  __syncthreads();  // the next tile uses the same memory
}

// Thread d is given the count of digit d `before` this tile, and its `total`. The tile goes through
// shared memory, so that neighbouring threads write neighbouring keys.
template <int Shift, int64_t Count, typename Key, typename Index>
GC_INLINE void radix_pass(int64_t* sorted, Key key, Index tile, int before, int total) {
  auto& ranking = *shared<DigitRanking<tile_keys / 256>>();
  TileKeys<tile_keys / 256> keys;
  keys.load(key, tile * tile_keys, keys_in<Count>(tile));
  int all;
  const int first = block_exclusive_scan(total, ranking.of_warps, all) + before;
  ranking.shifts[threadIdx.x] = first - ranking.arrange(keys, Shift);
  __syncthreads();
#pragma unroll
  for (int at = threadIdx.x % 256, n = 0; n < tile_keys / 256; ++n, at += 256) {
    const int64_t moved = ranking.keys[at];
    if (at < keys_in<Count>(tile)) sorted[ranking.shifts[digit_of(moved, Shift)] + at] = moved;
  }
  __syncthreads();
}

}  // namespace gc
