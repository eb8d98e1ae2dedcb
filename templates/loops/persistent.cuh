// What a persistent kernel needs: barriers between its stages, and registers that outlast a step.
#pragma once

#include "vector.cuh"

namespace gc {

// The barriers of a block, a cluster and a grid. What any thread stored before `sync`, all see after it.
struct BlockBarrier {
  GC_INLINE void sync() { __syncthreads(); }
};

struct ClusterBarrier {
  template <typename = void>
  GC_INLINE void sync() { sync_cluster(); }
};

// The grid barrier's counter. One round of arrivals adds up to the top bit, which is thus the phase. So
// it never needs a reset, even between launches, of which the runtime allows one at a time.
static __device__ unsigned grid_arrivals;

// A grid barrier can spin, since the launch is cooperative, and so all the blocks are resident.
template <unsigned Blocks>
class GridBarrier {
 public:
  GC_INLINE GridBarrier() : phase_(threadIdx.x == 0 ? load_acquire(&grid_arrivals) : 0) {}

  GC_INLINE void sync() {
    __syncthreads();
    if (threadIdx.x == 0) {
      add_release(&grid_arrivals, blockIdx.x == 0 ? top - (Blocks - 1) : 1);
      pause_before_polling();
      for (SpinWait spin; ((load_acquire(&grid_arrivals) ^ phase_) & top) == 0;) {
        spin.pause(&grid_arrivals);
      }
      phase_ ^= top;
    }
    __syncthreads();
  }

 private:
  static constexpr unsigned top = 0x80000000;
  unsigned phase_;
};

// A vector that a thread would otherwise load in every step. It keeps the type that it has in
// memory, since widening it would wait for the load.
template <typename T, int N>
struct Cached : Vector<T, N> {
  // Loads a vector that no other thread changes, in the first step alone.
  GC_INLINE auto once(bool is_first, const T* from) {
    if (is_first) fetch(from);
    return load<N>(this->elements);
  }

  // Loads a slice's vector: the next step's, `distance` away, is prefetched while this step computes.
  GC_INLINE auto ahead(bool is_first, const T* from, int64_t distance) {
    const auto now = once(is_first, from);
    fetch(from + distance);
    return now;
  }

 private:
  GC_INLINE void fetch(const T* from) {
    expect_aligned(from, alignof(Vector<T, N>));
    static_cast<Vector<T, N>&>(*this) = *reinterpret_cast<const Vector<T, N>*>(from);
  }
};

// Runs a fusion's tiles round-robin on `Count` of the blocks, from block `First` on.
template <int Tiles, int First, int Count, int Blocks, typename Fusion, typename... Pointers>
GC_INLINE void for_each_tile(const Fusion& fusion, Pointers... pointers) {
  const int rank = (blockIdx.x + Blocks - First) % Blocks;
  if (rank >= Count) return;
  if constexpr (Tiles == Count) {
    fusion(rank, pointers...);
  } else {
#pragma unroll 1
    for (int tile = rank; tile < Tiles; tile += Count) fusion(tile, pointers...);
  }
}

template <int Blocks, typename T>
GC_INLINE void copy(T* to, const T* from, int64_t count) {
#pragma unroll 1
  for (int64_t n = blockIdx.x * 256 + threadIdx.x; n < count; n += Blocks * 256) to[n] = from[n];
}

template <typename T>
GC_INLINE T* place(void* memory, int64_t offset) {
  return reinterpret_cast<T*>(static_cast<char*>(memory) + offset);
}

// Places an array of `count` elements that a step computes, so that the emulator can guard its ends.
template <typename T>
GC_INLINE T* place(void* memory, int64_t offset, int64_t count) {
  return static_cast<T*>(inner_buffer(place<T>(memory, offset), count * sizeof(T)));
}

template <typename T>
GC_INLINE void swap(T*& a, T*& b) {
  T* const first = a;
  a = b, b = first;
}

}  // namespace gc
