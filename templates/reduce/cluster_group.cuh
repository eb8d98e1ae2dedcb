// A whole cluster that works on one row. A barrier of the cluster would wait for all of a thread's
// earlier accesses, so the warps send each other their totals instead.
#pragma once

#include "hopper.cuh"
#include "thread_group.cuh"

namespace gc {

// No warp can be two combinations ahead of another, so two inboxes are enough. A block ends only
// once all that was meant for it has come.
template <int Lanes, int Blocks>
class ClusterTeam {
 public:
  // The remainder also shows the compiler that most steps need no test of their bounds.
  static GC_INLINE int lane() { return (blockIdx.x * (Lanes / Blocks) + threadIdx.x) % Lanes; }

  GC_INLINE ClusterTeam() {
    if (threadIdx.x < 2) {
      initialize(&shared<Inbox>()[threadIdx.x].full, 1);
      publish_barriers();
    }
    meet_cluster();
  }

  // Leaves every lane with the combination of all the lanes' values.
  template <typename T, typename Combine>
  GC_INLINE void combine(T& value, Combine op) {
    Inbox& inbox = shared<Inbox>()[round_ % 2];
    Team<32, 1>::combine(value, op);
    uint64_t word = 0;
    __builtin_memcpy(&word, &value, sizeof(T));
    if (threadIdx.x == 0) arrive_expecting(&inbox.full, sizeof(inbox.totals));
    if (threadIdx.x % 32 < Blocks) send(threadIdx.x % 32, &inbox.totals[lane() / 32], word, &inbox.full);
    wait(&inbox.full, round_++ / 2 % 2);
#pragma unroll
    for (int first = 0; first < Lanes / 32; first += 32) {
      T theirs;
      __builtin_memcpy(&theirs, &inbox.totals[first + threadIdx.x % 32], sizeof(T));
      value = first == 0 ? theirs : op(value, theirs);
    }
    Team<32, 1>::combine(value, op);
  }

 private:
  static_assert(Lanes % 1024 == 0);
  struct Inbox {
    Barrier full;
    uint64_t totals[Lanes / 32];
  };
  int round_ = 0;
};

}  // namespace gc
