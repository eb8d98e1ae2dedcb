// The instructions that only sm_90a has. Each has a twin in emulator/hopper_twins.h.
#pragma once

#include "types.cuh"

#ifdef GRAPHC_EMULATOR
#include "hopper_twins.h"
#else

namespace gc {

// Describes a stack of matrices to the copy engine, which moves boxes of 64 lines of 128 bytes.
// It swizzles them for wgmma, rounds float32 to TF32, and gives zeros outside the matrix.
struct alignas(64) TensorMap {
  uint64_t opaque[16];
};

// A phase ends once all the arrivals, and all the bytes that they announced, are in.
struct Barrier {
  uint64_t opaque;
};

GC_INLINE void initialize(Barrier* barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" :: "r"(shared_address(barrier)), "r"(arrivals));
}

// Shows initialized barriers to the copy engine and to the other blocks of the cluster.
GC_INLINE void publish_barriers() {
  asm volatile("fence.mbarrier_init.release.cluster; fence.proxy.async.shared::cta;" ::: "memory");
}

// Waits until all of the cluster's threads have got here, and orders nothing but what was published.
GC_INLINE void meet_cluster() { asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory"); }

GC_INLINE void arrive(Barrier* barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" :: "r"(shared_address(barrier)) : "memory");
}

// At the same barrier of the cluster's block with this rank.
GC_INLINE void arrive_at(Barrier* barrier, int rank) {
  asm volatile("{ .reg .b32 at; mapa.shared::cluster.u32 at, %0, %1;"
               "  mbarrier.arrive.shared::cluster.b64 _, [at]; }"
               :: "r"(shared_address(barrier)), "r"(rank) : "memory");
}

GC_INLINE void arrive_expecting(Barrier* barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
               :: "r"(shared_address(barrier)), "r"(bytes) : "memory");
}

// Stores to the same place in the cluster's block with this rank, whose barrier counts the bytes.
GC_INLINE void send(int rank, uint64_t* to, uint64_t word, Barrier* barrier) {
  asm volatile("{ .reg .b32 to, at; mapa.shared::cluster.u32 to, %1, %0; mapa.shared::cluster.u32 at, %3, %0;"
               "  st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b64 [to], %2, [at]; }"
               :: "r"(rank), "r"(shared_address(to)), "l"(word), "r"(shared_address(barrier)) : "memory");
}

// Once all the copies that this thread has started with `copy_async` are in.
GC_INLINE void arrive_after_copies(Barrier* barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" :: "r"(shared_address(barrier)) : "memory");
}

GC_INLINE void show_copies_to_products() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Until the latest phase of this parity has ended. A bug ends in a fault, not in a hung card.
GC_INLINE void wait(Barrier* barrier, int parity) {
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
               :: "r"(shared_address(barrier)), "r"(parity), "n"(longest_wait) : "memory");
}

// Starts to copy a box to the same place in all of the cluster's blocks, or with 1 to this one.
template <int Blocks>
GC_INLINE void load_box(void* to, const TensorMap& map, int at, int line, int matrix, Barrier* barrier) {
#define GC_LOAD_BOX(modifier, mask)                                                                    \
  asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes" modifier \
               " [%0], [%1, {%2, %3, %4}], [%5]" mask ";"                                              \
               :: "r"(shared_address(to)), "l"(&map), "r"(at), "r"(line), "r"(matrix),                 \
                  "r"(shared_address(barrier)), "h"(uint16_t((1 << Blocks) - 1)) : "memory")
  if constexpr (Blocks > 1) GC_LOAD_BOX(".multicast::cluster", ", %6");
  else GC_LOAD_BOX("", "");
#undef GC_LOAD_BOX
}

// The same for this block alone, from a stack of stacks.
GC_INLINE void load_box(void* to, const TensorMap& map, int at, int line, int matrix, int stack, Barrier* barrier) {
  asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
               " [%0], [%1, {%2, %3, %4, %5}], [%6];"
               :: "r"(shared_address(to)), "l"(&map), "r"(at), "r"(line), "r"(matrix), "r"(stack),
                  "r"(shared_address(barrier)) : "memory");
}

template <int Count>
GC_INLINE void give_up_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" :: "n"(Count)); }

template <int Count>
GC_INLINE void take_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" :: "n"(Count)); }

GC_INLINE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
GC_INLINE void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int Pending>
GC_INLINE void wait_for_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" :: "n"(Pending) : "memory");
}

// Keeps the compiler from moving any use of the sums across this point.
template <int Count>
GC_INLINE void pin(float (&sums)[Count]) {
#pragma unroll
  for (float& sum : sums) asm volatile("" : "+f"(sum) :: "memory");
}

template <int Count>
GC_INLINE void pin(uint32_t (&words)[Count]) {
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
#define GC_NAMES_96 GC_NAMES_64 \
  ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79" \
  ", %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95"
#define GC_NAMES_128 GC_NAMES_96 \
  ", %96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111" \
  ", %112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"
#define GC_4(n) "+f"(sums[n]), "+f"(sums[n + 1]), "+f"(sums[n + 2]), "+f"(sums[n + 3])
#define GC_16(n) GC_4(n), GC_4(n + 4), GC_4(n + 8), GC_4(n + 12)
#define GC_SUMS_32 GC_16(0), GC_16(16)
#define GC_SUMS_64 GC_SUMS_32, GC_16(32), GC_16(48)
#define GC_SUMS_96 GC_SUMS_64, GC_16(64), GC_16(80)
#define GC_SUMS_128 GC_SUMS_96, GC_16(96), GC_16(112)
#define GC_WGMMA_OF(count, shape_and_types, adding, descriptors, turns)                           \
  asm volatile("{ .reg .pred adds; setp.ne.b32 adds, " adding ", 0;"                              \
               "  wgmma.mma_async.sync.aligned." shape_and_types " {" GC_NAMES_##count "}, "      \
               descriptors ", adds, 1, 1" turns "; }"                                             \
               : GC_SUMS_##count : "r"(int(adds)), "l"(a), "l"(b), "n"(int(TurnsA)), "n"(int(TurnsB)))
#define GC_WGMMA(count, shape, adding, descriptors, turns)                                        \
  if constexpr (Count == count && is_same<T, bfloat16>)                                           \
    GC_WGMMA_OF(count, shape "k16.f32.bf16.bf16", adding, descriptors, turns);                    \
  if constexpr (Count == count && is_same<T, float16>)                                            \
    GC_WGMMA_OF(count, shape "k16.f32.f16.f16", adding, descriptors, turns);                      \
  if constexpr (Count == count && is_same<T, float>)                                              \
    GC_WGMMA_OF(count, shape "k8.f32.tf32.tf32", adding, descriptors, "")

// Four warps start a product of 64 rows and 2 Count columns, 32 bytes deep. `a` and `b` describe
// operands in shared memory, whose lines run along k unless they are turned.
template <typename T, bool TurnsA, bool TurnsB, int Count>
GC_INLINE void wgmma(float (&sums)[Count], uint64_t a, uint64_t b, bool adds) {
  GC_WGMMA(32, "m64n64", "%32", "%33, %34", ", %35, %36");
  GC_WGMMA(64, "m64n128", "%64", "%65, %66", ", %67, %68");
  GC_WGMMA(96, "m64n192", "%96", "%97, %98", ", %99, %100");
  GC_WGMMA(128, "m64n256", "%128", "%129, %130", ", %131, %132");
}

#define GC_WGMMA_FROM(count, shape_and_types, operands)                                      \
  asm volatile("wgmma.mma_async.sync.aligned." shape_and_types " {" GC_NAMES_##count "}, "   \
               operands ", 1, 1, 1, 1;"                                                      \
               : GC_SUMS_##count : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b))
#define GC_WGMMA_FROM_REGISTERS(count, shape, operands)                                      \
  if constexpr (Count == count && is_same<T, bfloat16>)                                      \
    GC_WGMMA_FROM(count, shape "k16.f32.bf16.bf16", operands);                               \
  if constexpr (Count == count && is_same<T, float16>)                                       \
    GC_WGMMA_FROM(count, shape "k16.f32.f16.f16", operands)

// Adds such a product, with four words of `a` in each lane as for mma.sync, and `b` turned.
template <typename T, int Count>
GC_INLINE void wgmma_from_registers(float (&sums)[Count], const uint32_t* a, uint64_t b) {
  GC_WGMMA_FROM_REGISTERS(32, "m64n64", "{%32, %33, %34, %35}, %36");
  GC_WGMMA_FROM_REGISTERS(64, "m64n128", "{%64, %65, %66, %67}, %68");
}

}  // namespace gc

#endif
