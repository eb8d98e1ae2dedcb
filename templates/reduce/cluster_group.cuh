// A whole cluster that reduces one row. The cluster's barrier would wait for all of a thread's earlier
// accesses, so the warps send each other their partial results through distributed shared memory instead.
#pragma once

#include "hopper.cuh"
#include "thread_group.cuh"

namespace gc {

// No warp can be two reductions ahead of another, so two inboxes are enough. A block ends only
// once all that was meant for it has come.
template <int Lanes, int Blocks>
class ClusterGroup {
  static_assert(Lanes % 1024 == 0);
  struct Inbox {
    Mbarrier full;
    uint64_t partials[Lanes / 32];
  };

 public:
  static constexpr int shared_bytes = 2 * sizeof(Inbox);

  // The remainder also shows the compiler that most steps need no test of their bounds.
  static GC_INLINE int lane() { return (blockIdx.x * (Lanes / Blocks) + threadIdx.x) % Lanes; }

  GC_INLINE ClusterGroup() {
    if (threadIdx.x < 2) {
      mbarrier_init(&shared<Inbox>()[threadIdx.x].full, 1);
      fence_barrier_init();
    }
    sync_cluster_relaxed();
  }

  // Leaves every lane with the reduction of all the lanes' values.
  template <typename T, typename Op>
  GC_INLINE void all_reduce(T& value, Op op) {
    Inbox& inbox = shared<Inbox>()[round_ % 2];
    ThreadGroup<32, 1>::all_reduce(value, op);
    uint64_t word = 0;
    __builtin_memcpy(&word, &value, sizeof(T));
    if (threadIdx.x == 0) mbarrier_arrive_expect_tx(&inbox.full, sizeof(inbox.partials));
    if (threadIdx.x % 32 < Blocks) st_async(threadIdx.x % 32, &inbox.partials[lane() / 32], word, &inbox.full);
    mbarrier_wait(&inbox.full, round_++ / 2 % 2);
#pragma unroll
    for (int first = 0; first < Lanes / 32; first += 32) {
      T theirs;
      __builtin_memcpy(&theirs, &inbox.partials[first + threadIdx.x % 32], sizeof(T));
      value = first == 0 ? theirs : op(value, theirs);
    }
    ThreadGroup<32, 1>::all_reduce(value, op);
  }

 private:
  int round_ = 0;
};

}  // namespace gc
