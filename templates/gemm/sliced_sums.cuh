// A tile's sums in shared memory, on their way from the warps that made them to the epilogue.
#pragma once

#include "gemm/common.cuh"

namespace gc {

// With sliced-K, each of the `KSlices` has its own sums, and they are added in order.
template <int BlockM, int BlockN, int KSlices>
class SlicedSums {
  static constexpr int pitch_ = BlockN + 4;

 public:
  static constexpr int sums_bytes = KSlices * BlockM * pitch_ * sizeof(float);  // for each GEMM of the fusion

  // Starts the `epilogue` on this thread's vector of a `round` of the tile. What it returns finishes
  // that vector, with the sums of each GEMM.
  template <int Width, int... Numbers, typename Epilogue, typename Index>
  static GC_INLINE auto start_epilogue(Epilogue epilogue, Index first_row, Index first_column, unsigned round = 0) {
    const unsigned n = (round * 256 + threadIdx.x) * Width, row = n / BlockN % BlockM, column = n % BlockN;
    const auto finish = epilogue(first_row + Index(row), first_column + Index(column));
    return [=] {
      if (BlockM * BlockN >= 256 * Width || n < BlockM * BlockN) finish(reduce_slices<Width>(Numbers, row, column)...);
    };
  }

  template <typename Finish>
  static GC_INLINE void run_epilogue(Finish finish) {
    __syncthreads();
    finish();
    __syncthreads();  // the next tile uses the same memory
  }

 protected:
  static GC_INLINE float* sum_at(int number, int slice, int row, int column) {
    return shared<float>() + ((number * KSlices + slice) * BlockM + row) * pitch_ + column;
  }

 private:
  template <int Width>
  static GC_INLINE Vector<float, Width> reduce_slices(int number, int row, int column) {
    auto sums = load<Width>(sum_at(number, 0, row, column));
#pragma unroll
    for (int slice = 1; slice < KSlices; ++slice) {
      const auto more = load<Width>(sum_at(number, slice, row, column));
#pragma unroll
      for (int i = 0; i < Width; ++i) sums[i] += more[i];
    }
    return sums;
  }
};

}  // namespace gc
