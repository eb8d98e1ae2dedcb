// What all the GEMMs share. Each computes C = A B, where A is M x K and B is K x N, a tile of
// BlockM x BlockN at a time: a mainloop steps along k, and an epilogue then runs on the accumulators.
#pragma once

#include "vector.cuh"

namespace gc {

// The axis along which an operand's elements are adjacent in memory.
enum class Major { K, MN };

// Sixteen bytes of a convolution's im2col matrix, which is never stored (implicit GEMM). Padding is not inside.
struct Im2colSource {
  const void* address;
  bool is_inside;
};

template <typename Index>
struct TileCoord {
  Index m, n;
};

// Threadblock rasterization: tiles are numbered down the columns of `group_m` rows at a time, so that
// those which run together cover a square, and find each other's operands in L2.
template <typename Index>
GC_INLINE TileCoord<Index> rasterize(Index tile, Index tiles_m, Index tiles_n) {
  const Index group_m = tiles_m < 16 ? tiles_m : 16, last = tiles_m % group_m ? tiles_m % group_m : group_m;
  const Index first = tile / (group_m * tiles_n) * group_m, within = tile - first * tiles_n;
  if (first + group_m > tiles_m) return {first + within % last, within / last};
  return {first + within % group_m, within / group_m};
}

template <int Count, typename Visit>
GC_INLINE void unrolled(Visit visit) {
#pragma unroll
  for (int n = 0; n < Count; ++n) visit(n);
}

// `start(n)` makes the loads of an epilogue's vector, and returns the rest of its work. The compiler would
// keep each load behind the store before it, so `Overlap` vectors are started before any is finished.
template <int Overlap, typename Start, typename... Rests>
GC_INLINE auto start_all(unsigned first, Start start, Rests... rests) {
  if constexpr (Overlap > 0) return start_all<Overlap - 1>(first + 1, start, rests..., start(first));
  else return [=]() GC_ALWAYS { (rests(), ...); };
}

template <int Count, int Overlap, typename Start>
GC_INLINE void for_each_overlapped(Start start) {
  constexpr int together = Count % Overlap ? Count & -Count : Overlap;
#pragma unroll (together > 1 ? 1 : 4)
  for (unsigned first = 0; first < Count; first += together) start_all<together>(first, start)();
}

constexpr int staging_bytes = 16 * 256;  // of shared memory, for one warp's epilogue

// The shared memory of a kernel whose warps' staging buffers take the place of the mainloop's `Bytes`.
template <int Bytes, int Warps>
constexpr int with_staging = Bytes > Warps * staging_bytes ? Bytes : Warps * staging_bytes;

// Runs the `epilogue` on each vector of a warp's 16 x Columns accumulators, rounded to Result. Tensor
// cores leave a thread pairs of neighbours from two rows, so the accumulators cross the warp's own
// `staging` buffer in shared memory, and the epilogue's accesses are coalesced.
template <typename Result, int Width, int Columns, int Overlap, typename Epilogue, typename Index>
GC_INLINE void warp_epilogue(const Wide<Result> (&acc)[Columns / 2], void* staging, Epilogue epilogue,
                             Index first_row, Index first_column) {
  constexpr int widest = staging_bytes / 16 / sizeof(Result), even = Columns & -Columns;
  constexpr int span = even < widest ? even : widest, swizzled = span < 64 ? span / 8 : 8;
  const unsigned lane = threadIdx.x % 32;
  const auto at = [&](unsigned row, unsigned column) {
    // An XOR swizzle: groups of eight trade places within a row, which spreads a column over the banks.
    return static_cast<Result*>(staging) + row * span + (column ^ row % swizzled * 8);
  };
  constexpr int spans = Columns / span;
#pragma unroll (spans > 4 ? 1 : spans)  // so many copies of an epilogue would double the time to compile
  for (int first = 0; first < Columns; first += span) {
    unrolled<spans>([&](int number) {  // registers have no run-time index
      if (number * span != first) return;
      unrolled<span / 4>([&](int pair) {
        const int n = number * span / 2 + 2 * pair;
        store(at(lane / 4 + pair % 2 * 8, pair / 2 * 8 + lane % 4 * 2), Vector<Wide<Result>, 2>{{acc[n], acc[n + 1]}});
      });
    });
    __syncwarp();
    for_each_overlapped<span / (2 * Width), Overlap>([&](unsigned step) {
      const unsigned n = (step * 32 + lane) * Width, row = n / span, column = n % span;
      const auto finish = epilogue(first_row + Index(row), first_column + Index(first + column));
      return [=] { finish(load<Width>(at(row, column))); };
    });
    __syncwarp();
  }
}

}  // namespace gc
