// What kernels share whose producer fills a ring of stages for wgmma.
#pragma once

#include "hopper.cuh"
#include "thread_group.cuh"

namespace gc {

constexpr int box_bytes = 64 * 128;

// Starts just before the first stage.
template <int Stages>
struct Cursor {
  int stage = Stages - 1, parity = 1;

  GC_INLINE void advance() {
    if (++stage == Stages) stage = 0, parity ^= 1;
  }

  GC_INLINE void skip(unsigned steps) {
    parity ^= (stage + steps) / Stages % 2;
    stage = (stage + steps) % Stages;
  }
};

// The shuffle tells the compiler that a whole warp has the same answer.
GC_INLINE int uniform_warp() { return shuffle(int(threadIdx.x / 32), 0); }

// An operand's descriptor: its address, the distance to the box that continues its lines, and that
// between groups of eight lines, all in units of 16 bytes; and the 128-byte swizzle.
GC_INLINE uint64_t describe(const char* boxes, int bytes_across = box_bytes) {
  return 1ull << 62 | uint64_t(1024 / 16) << 32 | (bytes_across / 16 << 16) + shared_address(boxes) % (1 << 18) / 16;
}

}  // namespace gc
