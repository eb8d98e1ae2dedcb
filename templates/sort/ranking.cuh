// Ranking a block's keys by one digit of their codes, stably. A code is the high word of a key.
#pragma once

#include "thread_group.cuh"

namespace gc {

constexpr int digits = 256, tile_keys = 4096, sort_warps = 8;
constexpr int64_t no_key = INT64_MAX;  // it fills a short tile, and stays at its end

GC_INLINE int digit_of(int64_t key, int shift) { return (uint32_t(key >> 32) ^ 0x80000000u) >> shift & digits - 1; }

// The sum of the terms of the block's earlier threads. `total` takes all of them.
GC_INLINE int block_exclusive_scan(int term, int (&of_warps)[sort_warps], int& total) {
  int of_warp = 0;
  int before = inclusive_scan<32>(term, of_warp) - term;
  if (threadIdx.x % 32 == 0) of_warps[threadIdx.x / 32] = of_warp;
  __syncthreads();
  total = 0;
#pragma unroll
  for (int warp = 0; warp < sort_warps; ++warp) {
    before += warp < threadIdx.x / 32 ? of_warps[warp] : 0;
    total += of_warps[warp];
  }
  return before;
}

// A thread's keys of a tile. Each warp has a run of the tile, and its lanes take turns.
template <int PerThread>
struct TileKeys {
  int64_t own[PerThread];

  static GC_INLINE int place(int n) { return (threadIdx.x / 32 % sort_warps * PerThread + n) * 32 + threadIdx.x % 32; }

  template <typename Key, typename Index>
  GC_INLINE void load(Key key, Index first, int count) {
#pragma unroll
    for (int n = 0; n < PerThread; ++n) {
      const int64_t nearest = key(first + minimum(place(n), count - 1))[0];  // a branch would make each load wait
      own[n] = place(n) < count ? nearest : no_key;
    }
  }
};

// The block's shared memory. Thread d looks after digit d.
template <int PerThread>
struct DigitRanking {
  int64_t keys[256 * PerThread];
  int counts[sort_warps][digits];
  int shifts[digits];  // for the caller
  int of_warps[sort_warps];

  // Stores the tile in `keys`, in the order of one digit. Returns where the thread's own digit begins.
  // The caller waits for the block before it reads them.
  GC_INLINE int arrange(const TileKeys<PerThread>& tile, int shift) {
    const int lane = threadIdx.x % 32;
    int* const ours = counts[threadIdx.x / 32];
#pragma unroll
    for (int digit = lane; digit < digits; digit += 32) ours[digit] = 0;

    int ranks[(PerThread + 1) / 2] = {};  // among the warp's keys of the same digit, two to a register
#pragma unroll
    for (int n = 0; n < PerThread; ++n) {
      const int digit = digit_of(tile.own[n], shift);
      const unsigned alike = lanes_with_same_byte(digit);
      __syncwarp();
      const int rank = ours[digit] + __popc(alike & (1u << lane) - 1);
      ranks[n / 2] |= rank << n % 2 * 16;
      __syncwarp();
      if (alike >> lane == 1) ours[digit] = rank + 1;
    }
    __syncthreads();

    int length = 0, total;
#pragma unroll
    for (int warp = 0; warp < sort_warps; ++warp) length += counts[warp][threadIdx.x];
    const int start = block_exclusive_scan(length, of_warps, total);
#pragma unroll
    for (int warp = 0, next = start; warp < sort_warps; ++warp) {
      const int count = counts[warp][threadIdx.x];
      counts[warp][threadIdx.x] = next, next += count;
    }
    __syncthreads();

#pragma unroll
    for (int n = 0; n < PerThread; ++n) {
      keys[ours[digit_of(tile.own[n], shift)] + (ranks[n / 2] >> n % 2 * 16 & 0xffff)] = tile.own[n];
    }
    return start;
  }
};

}  // namespace gc
