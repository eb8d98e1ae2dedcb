// The inline PTX that any kernel may use, and shared memory. Each function here has a twin in
// emulator/twins.h.
#pragma once

#include <stdint.h>

#define GC_INLINE __device__ __forceinline__
// For lambdas: one that stayed a function would force the registers that it captures into memory.
#define GC_ALWAYS __attribute__((always_inline))

#ifdef GRAPHC_EMULATOR
#include "twins.h"
#else

#ifndef CUDART_VERSION
#include "builtins.cuh"
#endif

namespace gc {

template <typename T>
GC_INLINE T* shared() {
  extern __shared__ __align__(1024) unsigned char memory[];
  return reinterpret_cast<T*>(memory);
}

GC_INLINE uint32_t shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

constexpr int64_t timeout_cycles = 1ll << 34;  // about ten seconds

// The cluster's barrier, from sm_90 on. As a template, it costs older cards nothing unless it is called.
template <typename = void>
GC_INLINE void sync_cluster() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }

// Programmatic dependent launch: a kernel may start before the one before it has ended, and waits here.
// The compiler is free to move read-only loads above the wait, but not above a branch that follows it.
// So the caller returns unless this gives true, which it always does.
GC_INLINE bool wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  int64_t now;
  asm volatile("griddepcontrol.wait; mov.u64 %0, %%clock64;" : "=l"(now) :: "memory");
  return now != -1;
#else
  return true;
#endif
}

// Lets the next kernel start once every block of this one has come here. Its own wait is as long as ever.
GC_INLINE void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

GC_INLINE unsigned load_acquire(const unsigned* word) {
  unsigned value;
  asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(value) : "l"(word) : "memory");
  return value;
}

GC_INLINE void add_release(unsigned* word, unsigned term) {
  asm volatile("red.release.gpu.global.add.u32 [%0], %1;" :: "l"(word), "r"(term) : "memory");
}

// A mask of the lanes that agree with this one in a bit of `word`. In C++ it takes twice the instructions.
GC_INLINE unsigned lanes_with_same_bit(unsigned word, unsigned bit) {
  unsigned lanes;
  asm volatile("{ .reg .pred p; and.b32 %0, %1, %2; setp.ne.u32 p, %0, 0; vote.sync.ballot.b32 %0, p, -1; @!p not.b32 %0, %0; }"
               : "=&r"(lanes) : "r"(word), "r"(bit));
  return lanes;
}

// An atomic, whose order changes no count.
GC_INLINE void increment_shared(int* count) {
  asm volatile("red.shared.add.u32 [%0], 1;" :: "r"(shared_address(count)) : "memory");
}

// A relaxed access is whole, and coherent across the card, but in no order with other accesses.
GC_INLINE uint64_t load_relaxed(const uint64_t* word) {
  uint64_t value;
  asm volatile("ld.relaxed.gpu.global.u64 %0, [%1];" : "=l"(value) : "l"(word) : "memory");
  return value;
}

GC_INLINE void store_relaxed(uint64_t* word, uint64_t value) {
  asm volatile("st.relaxed.gpu.global.u64 [%0], %1;" :: "l"(word), "l"(value) : "memory");
}

// Bounds a spin on a word: a bug ends in a fault, not in a hung card.
struct SpinWait {
  int64_t limit = clock64() + timeout_cycles;
  GC_INLINE void pause(const unsigned*) const {
    if (clock64() > limit) __trap();
  }
};

// Lets the stores of all blocks reach L2. A poll could not succeed sooner, and would hold them up.
GC_INLINE void pause_before_polling() {
  for (const unsigned start = clock(); unsigned(clock()) - start < 300;) {}
}

// The card itself faults on a misaligned vector.
GC_INLINE void expect_aligned(const void*, int) {}

// A buffer that lies within a larger one. The emulator guards its ends.
GC_INLINE void* inner_buffer(void* address, int64_t) { return address; }

// 2^x, to within two units in the last place. What would be subnormal is zero.
GC_INLINE float power_of_two(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// 1 / x to within a unit in the last place, if both are normal numbers. A division would branch,
// which keeps neighbours from overlapping.
GC_INLINE float near_reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// a + b, kept in its register. ptxas would repeat a plain addition at each of its many uses.
GC_INLINE uint32_t add_once(uint32_t a, uint32_t b) {
  asm("vadd.u32.u32.u32 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

GC_INLINE void prefetch(const void* address) { asm volatile("prefetch.global.L2 [%0];" :: "l"(address)); }

GC_INLINE float from_float16(uint16_t bits) {
  float x;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
  return x;
}

GC_INLINE uint16_t to_float16(double x) {
  uint16_t bits;
  asm("cvt.rn.f16.f64 %0, %1;" : "=h"(bits) : "d"(x));
  return bits;
}

// Two roundings in one instruction, which runs at four times the rate of a single one.
GC_INLINE uint32_t to_float16_pair(float low, float high) {
  uint32_t bits;
#if __CUDA_ARCH__ >= 800
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
#else
  asm("{ .reg .b16 l, h; cvt.rn.f16.f32 h, %1; cvt.rn.f16.f32 l, %2; mov.b32 %0, {l, h}; }"
      : "=r"(bits) : "f"(high), "f"(low));
#endif
  return bits;
}

#if __CUDA_ARCH__ >= 800
#define GC_HAS_AMPERE_ARITHMETIC

GC_INLINE uint32_t to_bfloat16_pair(float low, float high) {
  uint32_t bits;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
  return bits;
}

GC_INLINE float maximum(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

GC_INLINE float minimum(float a, float b) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}
#endif

}  // namespace gc

#endif
