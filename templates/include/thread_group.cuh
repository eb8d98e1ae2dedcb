// Threads that work together on one line. They always combine in the same order.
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

// `Lanes` threads, `Abreast` apart. The threads in between belong to the neighbouring teams.
template <int Lanes, int Abreast>
struct Team {
  static constexpr int span = Lanes * Abreast;

  static GC_INLINE int lane() { return threadIdx.x / Abreast % Lanes; }
  static GC_INLINE int number() { return threadIdx.x / span * Abreast + threadIdx.x % Abreast; }

  // Leaves every lane with the combination of all the lanes' values.
  template <typename T, int N, typename Combine>
  static GC_INLINE void combine(Vector<T, N>& values, Combine op) {
#pragma unroll
    for (int distance = Abreast; distance < (span < 32 ? span : 32); distance *= 2) {
#pragma unroll
      for (int i = 0; i < N; ++i) values[i] = op(values[i], shuffle_xor(values[i], distance));
    }
    if constexpr (Lanes > 1 && span > 32) {
      // One slot for each warp that holds some of the team's lanes.
      constexpr int apart = Abreast > 32 ? Abreast : 32, slots = span / apart;
      Vector<T, N>* const ours =
          shared<Vector<T, N>>() + threadIdx.x / span * slots * Abreast + threadIdx.x % Abreast;
      if (threadIdx.x % apart < Abreast) ours[threadIdx.x % span / apart * Abreast] = values;
      __syncthreads();
      values = ours[0];
#pragma unroll 8
      for (int slot = 1; slot < slots; ++slot) {
        const Vector<T, N> theirs = ours[slot * Abreast];
#pragma unroll
        for (int i = 0; i < N; ++i) values[i] = op(values[i], theirs[i]);
      }
      __syncthreads();  // the next reduction uses the same slots
    }
  }

  template <typename T, typename Combine>
  static GC_INLINE void combine(T& value, Combine op) {
    Vector<T, 1> one = {{value}};
    combine(one, op);
    value = one[0];
  }
};

// `carried` plus the terms of this lane and those before it. `carried` then takes in all the terms.
template <int Lanes, typename T>
GC_INLINE T running_total(T term, T& carried) {
  const int lane = threadIdx.x % Lanes;
#pragma unroll
  for (int distance = 1; distance < Lanes; distance *= 2) {
    const T earlier = shuffle(term, (lane - distance) & 31);
    if (lane >= distance) term = add(earlier, term);
  }
  const T total = add(carried, term);
  carried = Lanes > 1 ? shuffle(total, Lanes - 1) : total;
  return total;
}

}  // namespace gc
