// Reductions and scans among the threads that share a row or a column, always in the same order.
#pragma once

#include "math.cuh"
#include "vector.cuh"

namespace gc {

constexpr unsigned all_lanes = 0xffffffffu;

// Unary + widens small integers, which have no shuffle of their own.
template <typename T>
GC_INLINE T shuffle(T x, int lane) { return T(__shfl_sync(all_lanes, +x, lane)); }

template <typename T>
GC_INLINE T shuffle_xor(T x, int distance) { return T(__shfl_xor_sync(all_lanes, +x, distance)); }

// A mask of the lanes that have this lane's byte, from a ballot for each bit.
GC_INLINE unsigned lanes_with_same_byte(int byte) {
  unsigned alike = all_lanes;
#pragma unroll
  for (int bit = 1; bit < 256; bit *= 2) alike &= lanes_with_same_bit(byte, bit);
  return alike;
}

// `Lanes` threads, `Stride` apart. The threads in between belong to the neighbouring groups.
template <int Lanes, int Stride>
struct ThreadGroup {
  static constexpr int span = Lanes * Stride, apart = Stride > 32 ? Stride : 32;
  static constexpr int slots = Lanes > 1 && span > 32 ? span / apart : 0;  // one for each warp that the group spans
  template <int Threads, typename Value>
  static constexpr int shared_bytes = Threads / Lanes * slots * sizeof(Value);

  static GC_INLINE int lane() { return threadIdx.x / Stride % Lanes; }
  static GC_INLINE int index() { return threadIdx.x / span * Stride + threadIdx.x % Stride; }

  // Leaves every lane with the reduction of all the lanes' values, in a binary tree: by a butterfly of
  // shuffles within each warp, and then through shared memory.
  template <typename T, int N, typename Op>
  static GC_INLINE void all_reduce(Vector<T, N>& values, Op op) {
#pragma unroll
    for (int distance = Stride; distance < (span < 32 ? span : 32); distance *= 2) {
#pragma unroll
      for (int i = 0; i < N; ++i) values[i] = op(values[i], shuffle_xor(values[i], distance));
    }
    if constexpr (slots > 0) {
      Vector<T, N>* const ours =
          shared<Vector<T, N>>() + threadIdx.x / span * slots * Stride + threadIdx.x % Stride;
      if (threadIdx.x % apart < Stride) ours[threadIdx.x % span / apart * Stride] = values;
      __syncthreads();
      values = tree<slots>(ours, op);
      __syncthreads();  // the next reduction uses the same slots
    }
  }

  template <typename T, typename Op>
  static GC_INLINE void all_reduce(T& value, Op op) {
    Vector<T, 1> one = {{value}};
    all_reduce(one, op);
    value = one[0];
  }

 private:
  template <int Count, typename T, int N, typename Op>
  static GC_INLINE Vector<T, N> tree(const Vector<T, N>* first, Op op) {
    if constexpr (Count == 1) {
      return *first;
    } else {
      Vector<T, N> left = tree<Count / 2>(first, op);
      const Vector<T, N> right = tree<Count - Count / 2>(first + Count / 2 * Stride, op);
#pragma unroll
      for (int i = 0; i < N; ++i) left[i] = op(left[i], right[i]);
      return left;
    }
  }
};

// A Kogge-Stone scan: `carry` plus the terms of this lane and those before it. `carry` then takes in all the terms.
template <int Lanes, typename T>
GC_INLINE T inclusive_scan(T term, T& carry) {
  const int lane = threadIdx.x % Lanes;
#pragma unroll
  for (int distance = 1; distance < Lanes; distance *= 2) {
    const T earlier = shuffle(term, (lane - distance) & 31);
    if (lane >= distance) term = add(earlier, term);
  }
  const T total = add(carry, term);
  carry = Lanes > 1 ? shuffle(total, Lanes - 1) : total;
  return total;
}

}  // namespace gc
