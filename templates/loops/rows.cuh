// What the kernel of a loop with independent rows is made of.
#pragma once

#include "graphc.cuh"

namespace gc {

// Runs `count` steps from position `first` on. A step may be far shorter than a load from memory, so
// each step's slices are loaded `Ahead` steps early. Past the end, the last ones are loaded again.
template <int Ahead, int Direction, typename Index, typename Load, typename Step>
GC_INLINE void sweep(const Index first, const int count, Load load, Step step) {
  const auto load_at = [&](const int n) GC_ALWAYS { return load(first + Direction * minimum(n, count - 1)); };
  decltype(load(first)) queue[Ahead];
#pragma unroll
  for (int n = 0; n < Ahead; ++n) queue[n] = load_at(n);
#pragma unroll 1
  for (int done = 0; done < count; done += Ahead) {
#pragma unroll
    for (int n = 0; n < Ahead; ++n) {
      if (done + n == count) return;
      const auto slices = queue[n];
      queue[n] = load_at(done + n + Ahead);
      step(first + Direction * (done + n), slices);
    }
  }
}

// A thread's saved states of a forward loop, which began at `Start`: a checkpoint for each segment of
// steps, and every state of one segment. The states of neighbouring threads are adjacent.
template <typename State, int Steps, int Segment, int Start, int64_t Threads>
struct SavedStates {
  static constexpr int segments = (Steps + Segment - 1) / Segment, direction = Start ? -1 : 1;
  State* const own;

  static GC_INLINE int steps_before(int position) { return direction * (position - Start); }
  static GC_INLINE int first_of(int segment) { return Start + direction * segment * Segment; }
  static GC_INLINE int length_of(int segment) { return minimum(Segment, Steps - segment * Segment); }

  GC_INLINE State& checkpoint(int segment) const { return own[(Segment + segment) * Threads]; }
  GC_INLINE State& before(int position) const { return own[unsigned(steps_before(position)) % Segment * Threads]; }
};

}  // namespace gc
