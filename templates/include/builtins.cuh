// The part of cuda_runtime.h that graphc's kernels use. nvcc spends longer on that header than on most
// kernels, so graphc has it skipped, with -D__CUDA_RUNTIME_H__. The machine code is the same either way.
#pragma once

#include <device_launch_parameters.h>

#define GC_BUILTIN extern "C" __device__ __device_builtin__
#define GC_LIBM GC_BUILTIN
#include "libm.cuh"

GC_BUILTIN float rsqrtf(float);
GC_BUILTIN double rsqrt(double);
GC_BUILTIN unsigned __float_as_uint(float);
GC_BUILTIN float __uint_as_float(unsigned);
GC_BUILTIN int __ffs(int);
GC_BUILTIN int __popc(unsigned);
GC_BUILTIN void __syncthreads();
GC_BUILTIN void __trap();
GC_BUILTIN long clock();
GC_BUILTIN long long clock64();
GC_BUILTIN void __nvvm_bar_warp_sync(unsigned lanes);
GC_BUILTIN unsigned __nvvm_vote_ballot_sync(unsigned lanes, int vote);
GC_BUILTIN unsigned __nvvm_shfl_idx_sync(unsigned lanes, unsigned word, unsigned lane, unsigned last_lane);
GC_BUILTIN unsigned __nvvm_shfl_bfly_sync(unsigned lanes, unsigned word, unsigned distance, unsigned last_lane);
extern "C" __device__ unsigned long __nv_cvta_generic_to_shared_impl(const void*);

GC_INLINE void __syncwarp() { __nvvm_bar_warp_sync(~0u); }
GC_INLINE unsigned __ballot_sync(unsigned lanes, int vote) { return __nvvm_vote_ballot_sync(lanes, vote); }
GC_INLINE unsigned long __cvta_generic_to_shared(const void* pointer) { return __nv_cvta_generic_to_shared_impl(pointer); }

namespace gc {

// `shuffle(word)` on each 32 bits of x.
template <typename T, typename Shuffle>
GC_INLINE T by_words(T x, Shuffle shuffle) {
  unsigned words[sizeof x / 4];
  __builtin_memcpy(words, &x, sizeof x);
#pragma unroll
  for (int n = sizeof x / 4 - 1; n >= 0; --n) words[n] = shuffle(words[n]);
  __builtin_memcpy(&x, words, sizeof x);
  return x;
}

}  // namespace gc

template <typename T>
GC_INLINE T __shfl_sync(unsigned lanes, T x, int lane) {
  return gc::by_words(x, [=](unsigned word) { return __nvvm_shfl_idx_sync(lanes, word, lane, 31); });
}

template <typename T>
GC_INLINE T __shfl_xor_sync(unsigned lanes, T x, int distance) {
  return gc::by_words(x, [=](unsigned word) { return __nvvm_shfl_bfly_sync(lanes, word, distance, 31); });
}
