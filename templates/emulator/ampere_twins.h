// The functions of include/ampere.cuh, for a CPU. The GPU suite holds both to the same results.
#pragma once

#include "tensor_arithmetic.h"

namespace gc {

inline void cp_async(void* to, const void* from, int bytes) {
  expect_aligned(to, 16), expect_aligned(from, 16);
  __builtin_memset(to, 0, 16);
  __builtin_memcpy(to, from, bytes);
}

inline void cp_async_streaming(void* to, const void* from, int bytes) { cp_async(to, from, bytes); }
inline void cp_async_commit() {}
template <int Pending> void cp_async_wait() {}

template <bool Trans>
void ldmatrix(uint32_t (&words)[4], const void* row) {
  expect_aligned(row, 16);
  const auto rows = reinterpret_cast<const uint16_t* const*>(emulator::exchange(uintptr_t(row)));
  const int group = threadIdx.x % 32 / 4, pair = threadIdx.x % 4 * 2;
  for (int matrix = 0; matrix < 4; ++matrix) {
    const auto half = [&](int n) { return Trans ? rows[8 * matrix + n][group] : rows[8 * matrix + group][n]; };
    words[matrix] = half(pair) | uint32_t(half(pair + 1)) << 16;
  }
}

inline uint32_t round_to_tf32(uint32_t bits) {
  return (bits & 0x7fffffff) > 0x7f800000 ? 0x7fffe000 : (bits + 0x1000) & 0xffffe000;
}

inline uint32_t mask_and_flip(uint32_t x, uint32_t mask, uint32_t bits) { return (x & mask) ^ bits; }

template <typename T>
uint32_t multiply_add_pairs(uint32_t a, uint32_t b, uint32_t c) {
  const auto one = [&](float (*of)(uint32_t)) { return cast<T>(double(of(a)) * of(b) + of(c)); };
  return T::pack(one(T::low), one(T::high));
}

template <typename T>
void mma_sync(Wide<T>* acc, const Word<T> (&a)[4], Word<T> b0, Word<T> b1) {
  const Word<T> own[6] = {a[0], a[1], a[2], a[3], b0, b1};
  const auto lanes = reinterpret_cast<const Word<T>* const*>(emulator::exchange(uintptr_t(own)));
  const int group = threadIdx.x % 32 / 4, pair = threadIdx.x % 4 * 2;
  for (int n = 0; n < 4; ++n) {
    double sum = acc[n];
    for (int word = 0; word < 8; ++word) {
      const auto left = reinterpret_cast<const T*>(lanes[4 * group + word % 4] + word / 4 * 2 + n / 2);
      const auto right = reinterpret_cast<const T*>(lanes[4 * (pair + n % 2) + word % 4] + 4 + word / 4);
      for (int i = 0; i < sizeof(Word<T>) / sizeof(T); ++i) {
        sum += emulator::operand<T>(left + i) * emulator::operand<T>(right + i);
      }
    }
    acc[n] = emulator::rounded<Wide<T>>(sum);
  }
  __syncwarp();  // the others read `own` until here
}

}  // namespace gc
