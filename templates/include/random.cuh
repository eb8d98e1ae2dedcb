// Philox4x32-10 (Salmon et al., SC 2011). graphc/ops/random.py computes the same bits.
#pragma once

#include "vector.cuh"

namespace gc {

GC_INLINE Vector<uint32_t, 4> philox(uint64_t key, uint64_t low, uint64_t high) {
  uint32_t a = low, b = low >> 32, c = high, d = high >> 32;
  uint32_t key_low = key, key_high = key >> 32;
#pragma unroll
  for (int round = 0; round < 10; ++round) {
    const uint64_t first = uint64_t(a) * 0xD2511F53u, second = uint64_t(c) * 0xCD9E8D57u;
    a = uint32_t(second >> 32) ^ b ^ key_low, b = second;
    c = uint32_t(first >> 32) ^ d ^ key_high, d = first;
    key_low = add_once(key_low, 0x9E3779B9u), key_high = add_once(key_high, 0xBB67AE85u);
  }
  return {{a, b, c, d}};
}

// In [0, 1), with as many bits as T holds exactly. An int has a float's 24 bits. The elements of a
// vector share one block, which the compiler computes once.
template <typename T>
GC_INLINE Wide<T> uniform(int64_t key, int64_t draws, int64_t block, int element) {
  const auto words = philox(key, block, draws);
  if constexpr (is_same<T, double>) {
    const uint64_t high = element ? words[2] : words[0], low = element ? words[3] : words[1];
    return double((high << 32 | low) >> 11) * 0x1p-53;
  } else {
    constexpr int digits = sizeof(T) == 4 ? 24 : is_same<T, float16> ? 11 : 8;
    const uint32_t word = element < 2 ? (element ? words[1] : words[0])
                                      : (element == 2 ? words[2] : words[3]);
    if constexpr (is_same<T, int>) return word >> (32 - digits);
    else return float(word >> (32 - digits)) * (1.0f / (1 << digits));
  }
}

}  // namespace gc
