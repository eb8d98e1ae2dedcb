// Vectors: a few adjacent elements, moved by one instruction.
#pragma once

#include "types.cuh"

namespace gc {

template <typename T, int N>
struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Vector {
  T elements[N];

  GC_INLINE T& operator[](int i) { return elements[i]; }
  GC_INLINE const T& operator[](int i) const { return elements[i]; }

  static GC_INLINE Vector of(T x) {
    Vector all;
#pragma unroll
    for (int i = 0; i < N; ++i) all[i] = x;
    return all;
  }
};

template <int N, typename T>
GC_INLINE Vector<Wide<T>, N> load(const T* from) {
  expect_aligned(from, alignof(Vector<T, N>));
  if constexpr (is_half<T> && N == 1) {
    return {{float(*from)}};
  } else if constexpr (is_half<T>) {
    const auto pairs = *reinterpret_cast<const Vector<uint32_t, N / 2>*>(from);
    Vector<float, N> wide;
#pragma unroll
    for (int i = 0; i < N; ++i) wide[i] = i % 2 ? T::high(pairs[i / 2]) : T::low(pairs[i / 2]);
    return wide;
  } else {
    return *reinterpret_cast<const Vector<T, N>*>(from);
  }
}

template <int N, typename T>
GC_INLINE Vector<Wide<T>, N> load_if(bool is_inside, const T* from) {
  return is_inside ? load<N>(from) : Vector<Wide<T>, N>{};
}

template <int N, typename T>
GC_INLINE void store(T* to, const Vector<Wide<T>, N>& values) {
  expect_aligned(to, alignof(Vector<T, N>));
  if constexpr (is_half<T> && N == 1) {
    *to = values[0];
  } else if constexpr (is_half<T>) {
    Vector<uint32_t, N / 2> pairs;
#pragma unroll
    for (int i = 0; i < N / 2; ++i) pairs[i] = T::pack(values[2 * i], values[2 * i + 1]);
    *reinterpret_cast<Vector<uint32_t, N / 2>*>(to) = pairs;
  } else {
    *reinterpret_cast<Vector<T, N>*>(to) = values;
  }
}

template <typename Index, typename Extent>
GC_INLINE bool within(Index index, Extent extent) {
  return index >= 0 && index < extent;
}

// Wrapped if negative, and 0 if out of range. Other code raises the fault flag.
template <typename T, typename From>
GC_INLINE T checked_index(From index, int64_t lowest, int64_t size) {
  return index < lowest || index >= size ? 0 : index < 0 ? index + size : index;
}

}  // namespace gc
