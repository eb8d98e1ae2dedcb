// The instructions that only sm_90a has. Each has a twin in emulator/hopper_twins.h.
#pragma once

#include "types.cuh"

#ifdef GRAPHC_EMULATOR
#include "hopper_twins.h"
#else

namespace gc {

// A TMA descriptor (CUtensorMap) of a stack of matrices. TMA moves boxes of 64 rows of 128 bytes,
// with the 128-byte swizzle that wgmma reads. It rounds float32 to TF32, and gives zeros out of bounds.
struct alignas(64) TensorMap {
  uint64_t opaque[16];
};

// An mbarrier's phase ends once all the arrivals, and all the bytes that they announced, are in.
struct Mbarrier {
  uint64_t opaque;
};

GC_INLINE void mbarrier_init(Mbarrier* barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" :: "r"(shared_address(barrier)), "r"(arrivals));
}

// After this, its memory may hold anything.
GC_INLINE void mbarrier_invalidate(Mbarrier* barrier) {
  asm volatile("mbarrier.inval.shared::cta.b64 [%0];" :: "r"(shared_address(barrier)) : "memory");
}

// Shows initialized mbarriers to TMA and to the other blocks of the cluster.
GC_INLINE void fence_barrier_init() {
  asm volatile("fence.mbarrier_init.release.cluster; fence.proxy.async.shared::cta;" ::: "memory");
}

// Waits for all of the cluster's threads, and orders nothing but what `fence_barrier_init` showed.
GC_INLINE void sync_cluster_relaxed() { asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory"); }

GC_INLINE void mbarrier_arrive(Mbarrier* barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" :: "r"(shared_address(barrier)) : "memory");
}

// Arrives at the same mbarrier in the cluster's block with this rank.
GC_INLINE void mbarrier_arrive_remote(Mbarrier* barrier, int rank) {
  asm volatile("{ .reg .b32 at; mapa.shared::cluster.u32 at, %0, %1;"
               "  mbarrier.arrive.shared::cluster.b64 _, [at]; }"
               :: "r"(shared_address(barrier)), "r"(rank) : "memory");
}

GC_INLINE void mbarrier_arrive_expect_tx(Mbarrier* barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
               :: "r"(shared_address(barrier)), "r"(bytes) : "memory");
}

// Stores to distributed shared memory: the same place in the block with this rank, whose mbarrier counts the bytes.
GC_INLINE void st_async(int rank, uint64_t* to, uint64_t word, Mbarrier* barrier) {
  asm volatile("{ .reg .b32 to, at; mapa.shared::cluster.u32 to, %1, %0; mapa.shared::cluster.u32 at, %3, %0;"
               "  st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b64 [to], %2, [at]; }"
               :: "r"(rank), "r"(shared_address(to)), "l"(word), "r"(shared_address(barrier)) : "memory");
}

// Arrives once all the copies that this thread has started with `cp_async` are in.
GC_INLINE void cp_async_mbarrier_arrive(Mbarrier* barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" :: "r"(shared_address(barrier)) : "memory");
}

// Shows what `cp_async` wrote to wgmma, which reads through the async proxy.
GC_INLINE void fence_proxy_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Waits until the latest phase of this parity has ended. A bug ends in a fault, not in a hung card.
GC_INLINE void mbarrier_wait(Mbarrier* barrier, int phase) {
  asm volatile("{ .reg .pred done; .reg .b64 now, limit;\n"
               "  mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
               "  @done bra DONE;\n"
               "  mov.u64 limit, %%clock64; add.u64 limit, limit, %2;\n"
               "AGAIN:\n"
               "  mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
               "  @done bra DONE;\n"
               "  mov.u64 now, %%clock64; setp.gt.u64 done, now, limit;\n"
               "  @!done bra AGAIN;\n"
               "  trap;\n"
               "DONE: }"
               :: "r"(shared_address(barrier)), "r"(phase), "n"(timeout_cycles) : "memory");
}

// Starts to load the box at (x, y) of a matrix. A `Multicast` above 1 sends it to all the cluster's blocks.
template <int Multicast>
GC_INLINE void tma_load(void* to, const TensorMap& map, int x, int y, int matrix, Mbarrier* barrier) {
#define GC_TMA_LOAD(modifier, mask)                                                                   \
  asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes" modifier \
               " [%0], [%1, {%2, %3, %4}], [%5]" mask ";"                                             \
               :: "r"(shared_address(to)), "l"(&map), "r"(x), "r"(y), "r"(matrix),                    \
                  "r"(shared_address(barrier)), "h"(uint16_t((1 << Multicast) - 1)) : "memory")
  if constexpr (Multicast > 1) GC_TMA_LOAD(".multicast::cluster", ", %6");
  else GC_TMA_LOAD("", "");
#undef GC_TMA_LOAD
}

// Starts to load a box for this block alone, from a stack of stacks.
GC_INLINE void tma_load(void* to, const TensorMap& map, int x, int y, int matrix, int stack, Mbarrier* barrier) {
  asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
               " [%0], [%1, {%2, %3, %4, %5}], [%6];"
               :: "r"(shared_address(to)), "l"(&map), "r"(x), "r"(y), "r"(matrix), "r"(stack),
                  "r"(shared_address(barrier)) : "memory");
}

// Starts to load one tap of 64 successive windows, of which the first has its corner at (x, y) of an image.
template <int Multicast>
GC_INLINE void tma_load_im2col(void* to, const TensorMap& map, int channel, int x, int y, int image, int tap_x, int tap_y, Mbarrier* barrier) {
#define GC_TMA_LOAD(modifier, mask)                                                                          \
  asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.im2col.mbarrier::complete_tx::bytes" modifier \
               " [%0], [%1, {%2, %3, %4, %5}], [%6], {%7, %8}" mask ";"                                      \
               :: "r"(shared_address(to)), "l"(&map), "r"(channel), "r"(x), "r"(y), "r"(image),              \
                  "r"(shared_address(barrier)), "h"(uint16_t(tap_x)), "h"(uint16_t(tap_y)),                  \
                  "h"(uint16_t((1 << Multicast) - 1)) : "memory")
  if constexpr (Multicast > 1) GC_TMA_LOAD(".multicast::cluster", ", %9");
  else GC_TMA_LOAD("", "");
#undef GC_TMA_LOAD
}

template <int Count>
GC_INLINE void warpgroup_reg_dealloc() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" :: "n"(Count)); }

template <int Count>
GC_INLINE void warpgroup_reg_alloc() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" :: "n"(Count)); }

GC_INLINE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
GC_INLINE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int Pending>
GC_INLINE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" :: "n"(Pending) : "memory");
}

// Keeps the compiler from moving any use of these registers across this point: wgmma is asynchronous.
template <int Count>
GC_INLINE void fence_operand(float (&acc)[Count]) {
#pragma unroll
  for (float& x : acc) asm volatile("" : "+f"(x) :: "memory");
}

template <int Count>
GC_INLINE void fence_operand(uint32_t (&words)[Count]) {
#pragma unroll
  for (uint32_t& word : words) asm volatile("" : "+r"(word) :: "memory");
}

// Inline PTX has to spell out every register.
#define GC_NAMES_32 \
  "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15" \
  ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define GC_NAMES_64 GC_NAMES_32 \
  ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47" \
  ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define GC_NAMES_80 GC_NAMES_64 \
  ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79"
#define GC_NAMES_96 GC_NAMES_80 \
  ", %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95"
#define GC_NAMES_128 GC_NAMES_96 \
  ", %96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111" \
  ", %112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"
#define GC_4(n) "+f"(acc[n]), "+f"(acc[n + 1]), "+f"(acc[n + 2]), "+f"(acc[n + 3])
#define GC_16(n) GC_4(n), GC_4(n + 4), GC_4(n + 8), GC_4(n + 12)
#define GC_ACC_32 GC_16(0), GC_16(16)
#define GC_ACC_64 GC_ACC_32, GC_16(32), GC_16(48)
#define GC_ACC_80 GC_ACC_64, GC_16(64)
#define GC_ACC_96 GC_ACC_80, GC_16(80)
#define GC_ACC_128 GC_ACC_96, GC_16(96), GC_16(112)
#define GC_WGMMA_SS_OF(count, shape_and_types, predicate, descriptors, transposes)           \
  asm volatile("{ .reg .pred adds; setp.ne.b32 adds, " predicate ", 0;"                      \
               "  wgmma.mma_async.sync.aligned." shape_and_types " {" GC_NAMES_##count "}, " \
               descriptors ", adds, 1, 1" transposes "; }"                                   \
               : GC_ACC_##count : "r"(int(accumulates)), "l"(a), "l"(b), "n"(int(TransA)), "n"(int(TransB)))
#define GC_WGMMA_SS(count, shape, predicate, descriptors, transposes)                     \
  if constexpr (Count == count && is_same<T, bfloat16>)                                   \
    GC_WGMMA_SS_OF(count, shape "k16.f32.bf16.bf16", predicate, descriptors, transposes); \
  if constexpr (Count == count && is_same<T, float16>)                                    \
    GC_WGMMA_SS_OF(count, shape "k16.f32.f16.f16", predicate, descriptors, transposes);   \
  if constexpr (Count == count && is_same<T, float>)                                      \
    GC_WGMMA_SS_OF(count, shape "k8.f32.tf32.tf32", predicate, descriptors, "")

// A warpgroup starts an MMA of 64 rows and 2 Count columns, 32 bytes deep in k. Both operands are
// in shared memory (SS), given by descriptors, and are K-major unless they are transposed.
template <typename T, bool TransA, bool TransB, int Count>
GC_INLINE void wgmma_ss(float (&acc)[Count], uint64_t a, uint64_t b, bool accumulates) {
  GC_WGMMA_SS(32, "m64n64", "%32", "%33, %34", ", %35, %36");
  GC_WGMMA_SS(64, "m64n128", "%64", "%65, %66", ", %67, %68");
  GC_WGMMA_SS(80, "m64n160", "%80", "%81, %82", ", %83, %84");
  GC_WGMMA_SS(96, "m64n192", "%96", "%97, %98", ", %99, %100");
  GC_WGMMA_SS(128, "m64n256", "%128", "%129, %130", ", %131, %132");
}

#define GC_WGMMA_RS_OF(count, shape_and_types, operands)                                   \
  asm volatile("wgmma.mma_async.sync.aligned." shape_and_types " {" GC_NAMES_##count "}, " \
               operands ", 1, 1, 1, 1;"                                                    \
               : GC_ACC_##count : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b))
#define GC_WGMMA_RS(count, shape, operands)                     \
  if constexpr (Count == count && is_same<T, bfloat16>)         \
    GC_WGMMA_RS_OF(count, shape "k16.f32.bf16.bf16", operands); \
  if constexpr (Count == count && is_same<T, float16>)          \
    GC_WGMMA_RS_OF(count, shape "k16.f32.f16.f16", operands)

// The same MMA, always accumulating, with A's fragment in registers (RS) as for mma.sync, and B MN-major.
template <typename T, int Count>
GC_INLINE void wgmma_rs(float (&acc)[Count], const uint32_t* a, uint64_t b) {
  GC_WGMMA_RS(32, "m64n64", "{%32, %33, %34, %35}, %36");
  GC_WGMMA_RS(64, "m64n128", "{%64, %65, %66, %67}, %68");
}

}  // namespace gc

#endif
