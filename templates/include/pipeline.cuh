// The producer/consumer pipeline of warp-specialized kernels. Its stages form a circular buffer in
// shared memory, and each has two mbarriers: `full` once its loads are in, and `empty` once it is read.
#pragma once

#include "hopper.cuh"
#include "thread_group.cuh"

namespace gc {

constexpr int box_bytes = 64 * 128;  // what one TMA load moves

// A thread's place in the pipeline. It starts just before the first stage, and the phase flips at each wrap.
template <int Stages>
struct PipelineState {
  int stage = Stages - 1, phase = 1;

  GC_INLINE void advance() {
    if (++stage == Stages) stage = 0, phase ^= 1;
  }

  GC_INLINE void skip(unsigned steps) {
    phase ^= (stage + steps) / Stages % 2;
    stage = (stage + steps) % Stages;
  }
};

// The shuffle tells the compiler that a whole warp has the same answer.
GC_INLINE int uniform_warp() { return shuffle(int(threadIdx.x / 32), 0); }

// A wgmma operand's descriptor: its address, the leading offset (to the box that continues its rows)
// and the stride offset (between groups of eight rows), all in units of 16 bytes; and the 128-byte swizzle.
GC_INLINE uint64_t smem_descriptor(const char* boxes, int leading_bytes = box_bytes) {
  return 1ull << 62 | uint64_t(1024 / 16) << 32 | (leading_bytes / 16 << 16) + shared_address(boxes) % (1 << 18) / 16;
}

}  // namespace gc
