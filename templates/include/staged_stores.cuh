// Results that go through shared memory, since the threads that compute them would store them in fragments.
#pragma once

#include "vector.cuh"

namespace gc {

// Copies `rows` runs of `length` elements, at most `Longest`, in aligned vectors. The first begins at
// `to[first]`. Its copy begins at `staged[first % Width]`, and so the pitches must be equal modulo `Width`.
template <int Width, int Longest, int StagedPitch, typename T, typename Index>
GC_INLINE void store_runs(T* to, const T* staged, Index first, Index pitch, int rows, int length) {
  constexpr unsigned across = (Longest + Width - 1) / Width + 1;
  using Whole = Vector<T, Width>;
  for (unsigned n = threadIdx.x; n < rows * across; n += 256) {
    const int row = n / across, start = unsigned(first) % Width + row * StagedPitch;
    const int at = int(n % across * Width) - int(unsigned(start) % Width);
    T* const run = to + first + row * pitch;
    if (at >= 0 && at + Width <= length) {
      expect_aligned(run + at, alignof(Whole));
      *reinterpret_cast<Whole*>(run + at) = *reinterpret_cast<const Whole*>(staged + start + at);
    } else {
#pragma unroll
      for (int i = 0; i < Width; ++i) {
        if (within(at + i, length)) run[at + i] = staged[start + at + i];
      }
    }
  }
}

}  // namespace gc
