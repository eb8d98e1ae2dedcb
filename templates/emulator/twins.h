// The functions of include/hardware.cuh, for a CPU. The GPU suite holds both to the same results.
#pragma once

namespace gc {

template <typename T>
T* shared() {
  return reinterpret_cast<T*>(emulator::running.shared);
}

inline uint32_t shared_address(const void* pointer) {
  return static_cast<const unsigned char*>(pointer) - emulator::running.shared;
}

inline void sync_cluster() { emulator::wait_for_cluster(); }

inline bool wait_for_previous_kernel() { return true; }
inline void let_next_kernel_start() {}

inline unsigned load_acquire(const unsigned* word) { return *word; }
inline void add_release(unsigned* word, unsigned term) { *word += term; }
inline unsigned lanes_with_same_bit(unsigned word, unsigned bit) { return __ballot_sync(~0u, word & bit) ^ (word & bit ? 0 : ~0u); }
inline void increment_shared(int* count) { ++*count; }
inline uint64_t load_relaxed(const uint64_t* word) { return *word; }
inline void store_relaxed(uint64_t* word, uint64_t value) { *word = value; }

struct SpinWait {
  void pause(const unsigned* word) const { emulator::wait_for_change(word); }
};

inline void pause_before_polling() {}

inline void expect_aligned(const void* address, int alignment) {
  if (reinterpret_cast<uintptr_t>(address) % alignment) emulator::fail("a vector is misaligned");
}

inline void* inner_buffer(void* address, int64_t nbytes) { return emulator::inner_buffer(address, nbytes); }

inline float power_of_two(float x) { return x < -126 ? 0 : exp2f(x); }

inline float near_reciprocal(float x) { return 1 / x; }
inline uint32_t add_once(uint32_t a, uint32_t b) { return a + b; }
inline void prefetch(const void*) {}

inline float from_float16(uint16_t bits) {
  const uint32_t magnitude = uint32_t(bits & 0x7fff) << 13;
  // Scaling moves the exponent to float's bias, and turns subnormals into normals.
  const float x = (bits & 0x7c00) == 0x7c00 ? __uint_as_float(magnitude | 0x7f800000)
                                            : __uint_as_float(magnitude) * 0x1p112f;
  return bits >> 15 ? -x : x;
}

inline uint16_t to_float16(double x) {
  if (x != x) return 0x7fff;
  const uint64_t bits = __builtin_bit_cast(uint64_t, x);
  const uint16_t sign = bits >> 63 << 15;
  const int exponent = int(bits >> 52 & 0x7ff) - 1023;
  if (exponent > 15) return sign | 0x7c00;
  const int binade = exponent < -14 ? -14 : exponent;
  // The count of units in the last place. If it rounds up, it carries into the exponent.
  const int units = int(::rint(::fabs(x) * __builtin_ldexp(1, 10 - binade)));
  return sign | (((binade + 14) << 10) + units);
}

inline uint32_t to_float16_pair(float low, float high) {
  return uint32_t(to_float16(high)) << 16 | to_float16(low);
}

}  // namespace gc
