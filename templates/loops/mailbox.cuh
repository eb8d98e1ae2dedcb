// An all-gather of a small carry among the blocks of a grid, without a grid barrier.
//
// A barrier takes three trips to L2 before the data can make its own: the stores, the arrival and
// the poll. Here each element travels in one word with the number of its step, as in NCCL's LL protocol,
// so the poll is the load. Every block sends some of the carry and waits for all of it. So none can be
// two steps ahead of another, and two sets of words are enough.
#pragma once

#include "math.cuh"
#include "vector.cuh"

namespace gc {

template <typename T>
struct MailboxSlot {
  static_assert(sizeof(T) == 4);
  uint64_t* word;
  uint32_t step;

  GC_INLINE void operator=(T x) const {
    store_relaxed(word, uint64_t(step) << 32 | (is_float<T> ? __float_as_uint(x) : uint32_t(x)));
  }

  GC_INLINE MailboxSlot operator&() const { return *this; }
};

template <typename T, int N>
GC_INLINE void store(MailboxSlot<T> to, const Vector<T, N>& values) {
#pragma unroll
  for (int i = 0; i < N; ++i) MailboxSlot<T>{to.word + i, to.step} = values[i];
}

template <typename T, int Count>
class Mailbox {
  static constexpr int pitch = (Count + 15) / 16 * 16;

 public:
  static constexpr int shared_bytes = 2 * pitch * sizeof(T);

  // `words` and `copies` each have room for the carry twice. The copies are the block's own, in shared memory.
  GC_INLINE Mailbox(uint64_t* words, T* copies) : words_(words), copies_(copies) {}

  // Takes the carry's first value, and clears the words. A grid barrier must follow.
  GC_INLINE void open(const T* first) const {
    for (int n = threadIdx.x; n < Count; n += 256) {
      now()[n] = first[n];
      if (blockIdx.x == 0) words_[n] = words_[pitch + n] = 0;
    }
  }

  GC_INLINE T* now() const { return copies_ + step_ % 2 * pitch; }
  GC_INLINE MailboxSlot<T> operator[](int n) const { return {words_ + step_ % 2 * pitch + n, step_}; }

  // Waits for what this step has sent, which becomes `now`. A barrier of the block must follow.
  GC_INLINE void receive() {
    constexpr int rounds = (Count + 255) / 256;
    const uint64_t* const words = words_ + step_ % 2 * pitch;
    const auto own = [](int round) { return minimum(round * 256 + int(threadIdx.x), Count - 1); };
    uint64_t seen[rounds] = {};
    pause_before_polling();
    for (SpinWait spin;;) {
      const uint64_t* late = nullptr;
#pragma unroll
      for (int round = 0; round < rounds; ++round) {
        if (seen[round] >> 32 != step_) seen[round] = load_relaxed(words + own(round));
      }
#pragma unroll
      for (int round = 0; round < rounds; ++round) late = seen[round] >> 32 == step_ ? late : words + own(round);
      if (late == nullptr) break;
      spin.pause(reinterpret_cast<const unsigned*>(late) + 1);
    }
    ++step_;
#pragma unroll
    for (int round = 0; round < rounds; ++round) {
      const uint32_t bits = seen[round];
      if (round * 256 + threadIdx.x < Count) now()[own(round)] = is_float<T> ? T(__uint_as_float(bits)) : T(bits);
    }
  }

 private:
  uint64_t* words_;
  T* copies_;
  uint32_t step_ = 1;
};

}  // namespace gc
