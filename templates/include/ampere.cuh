// The instructions of a GEMM by mma.sync: those of sm_80, and what stands in for them on sm_75.
// Each has a twin in emulator/ampere_twins.h.
#pragma once

#include "types.cuh"

namespace gc {

// What one register of an operand's fragment holds: two 16-bit floats, or one wider number.
template <typename T> struct WordOf { using Type = uint32_t; };
template <> struct WordOf<double> { using Type = double; };
template <typename T> using Word = typename WordOf<T>::Type;

}  // namespace gc

#ifdef GRAPHC_EMULATOR
#include "ampere_twins.h"
#else

namespace gc {

#if __CUDA_ARCH__ >= 800
// Starts to copy `bytes` to shared memory, and fills the rest of 16 with zeros.
GC_INLINE void cp_async(void* to, const void* from, int bytes) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
               :: "r"(shared_address(to)), "l"(from), "r"(bytes) : "memory");
}

// The same for data that is read once. L2 evicts it first, and so keeps activations and code.
// ptxas before 13.4 emits an illegal instruction if a term of the address is in a uniform register.
// So the address is no sum: threadIdx.y is zero, but differs by thread for all that ptxas knows.
GC_INLINE void cp_async_streaming(void* to, const void* from, int bytes) {
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2, %3;"
               :: "r"(shared_address(to) ^ threadIdx.y), "l"(from), "r"(bytes), "l"(policy) : "memory");
}

GC_INLINE void cp_async_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int Pending>
GC_INLINE void cp_async_wait() { asm volatile("cp.async.wait_group %0;" :: "n"(Pending) : "memory"); }
#else
#define GC_LACKS_CP_ASYNC

GC_INLINE void cp_async_commit() {}
template <int Pending> GC_INLINE void cp_async_wait() {}
#endif

// Loads four matrices of 8 rows of 16 bytes. Each lane names a row, and gets a word of each matrix.
template <bool Trans>
GC_INLINE void ldmatrix(uint32_t (&words)[4], const void* row) {
#define GC_LDMATRIX(modifier)                                                            \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" modifier ".shared.b16 {%0, %1, %2, %3}, [%4];" \
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])         \
               : "r"(shared_address(row)) : "memory")
  if constexpr (Trans) GC_LDMATRIX(".trans");
  else GC_LDMATRIX("");
#undef GC_LDMATRIX
}

GC_INLINE uint32_t round_to_tf32(uint32_t bits) {
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(__uint_as_float(bits)));
  return bits;
}

// (x & mask) ^ bits, in one instruction. Given two constants, the compiler would take two.
GC_INLINE uint32_t mask_and_flip(uint32_t x, uint32_t mask, uint32_t bits) {
  asm("lop3.b32 %0, %0, %1, %2, 0x6a;" : "+r"(x) : "r"(mask), "r"(bits));
  return x;
}

// a b + c on pairs of 16-bit floats, rounded once.
template <typename T>
GC_INLINE uint32_t multiply_add_pairs(uint32_t a, uint32_t b, uint32_t c) {
  if constexpr (is_same<T, float16>) asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  else asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}

// One m16n8 MMA, 8 words deep in k: the warp adds a b to four accumulators in each lane.
template <typename T>
GC_INLINE void mma_sync(Wide<T>* acc, const Word<T> (&a)[4], Word<T> b0, Word<T> b1) {
#define GC_MMA(types, sum, word)                                                              \
  asm("mma.sync.aligned." types " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : sum(acc[0]), sum(acc[1]), sum(acc[2]), sum(acc[3])                                    \
      : word(a[0]), word(a[1]), word(a[2]), word(a[3]), word(b0), word(b1))
  if constexpr (is_same<T, bfloat16>) {
    GC_MMA("m16n8k16.row.col.f32.bf16.bf16.f32", "+f", "r");
  } else if constexpr (is_same<T, float16>) {
#if __CUDA_ARCH__ >= 800
    GC_MMA("m16n8k16.row.col.f32.f16.f16.f32", "+f", "r");
#else
#pragma unroll
    for (int n = 0; n < 2; ++n) {
      asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
          : "+f"(acc[0]), "+f"(acc[1]), "+f"(acc[2]), "+f"(acc[3]) : "r"(a[2 * n]), "r"(a[2 * n + 1]), "r"(n ? b1 : b0));
    }
#endif
  } else if constexpr (is_same<T, float>) {
    GC_MMA("m16n8k8.row.col.f32.tf32.tf32.f32", "+f", "r");
  } else {
#if __CUDA_ARCH__ >= 900
    GC_MMA("m16n8k8.row.col.f64.f64.f64.f64", "+d", "d");
#else
#pragma unroll
    for (int n = 0; n < 4; ++n) {
      asm("mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%0, %1}, {%2}, {%3}, {%0, %1};"
          : "+d"(acc[n % 2 * 2]), "+d"(acc[n % 2 * 2 + 1]) : "d"(a[n]), "d"(n < 2 ? b0 : b1));
    }
#endif
  }
#undef GC_MMA
}

}  // namespace gc

#endif

namespace gc {

template <typename T>
GC_INLINE uint32_t multiply_pairs(uint32_t a, uint32_t b) { return multiply_add_pairs<T>(a, b, 0x80008000); }

template <typename T>
GC_INLINE uint32_t subtract_pairs(uint32_t a, uint32_t b) {
  return multiply_add_pairs<T>(b, is_same<T, float16> ? 0xbc00bc00 : 0xbf80bf80, a);  // times -1
}

// Two MMAs side by side, for a fragment of B whose 16 columns lie as the 16 rows of A's do.
template <typename T>
GC_INLINE void mma_16x16(Wide<T>* acc, const Word<T> (&a)[4], const Word<T> (&b)[4]) {
  mma_sync<T>(acc, a, b[0], b[2]);
  mma_sync<T>(acc + 4, a, b[1], b[3]);
}

}  // namespace gc
