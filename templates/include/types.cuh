// The 16-bit floats, and conversions. They exist only in memory: in registers they are floats.
#pragma once

#include "hardware.cuh"

namespace gc {

template <typename A, typename B> constexpr bool is_same = false;
template <typename A> constexpr bool is_same<A, A> = true;
template <typename T> constexpr bool is_float = is_same<T, float> || is_same<T, double>;

constexpr float infinity = __builtin_huge_valf();
constexpr float nan = __builtin_nanf("");

#ifndef GC_HAS_AMPERE_ARITHMETIC
GC_INLINE uint32_t to_bfloat16_pair(float low, float high) {
  const auto to_nearest_even = [](float x) -> uint32_t {
    const uint32_t bits = __float_as_uint(x);
    return x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  };
  return to_nearest_even(high) << 16 | to_nearest_even(low);
}
#endif

struct float16 {
  uint16_t bits;
  float16() = default;
  GC_INLINE float16(float x) : bits(pack(x, 0)) {}
  GC_INLINE explicit operator float() const { return from_float16(bits); }

  static GC_INLINE uint32_t pack(float low, float high) { return to_float16_pair(low, high); }
  static GC_INLINE float low(uint32_t pair) { return from_float16(pair); }
  static GC_INLINE float high(uint32_t pair) { return from_float16(pair >> 16); }
};

struct bfloat16 {
  uint16_t bits;
  bfloat16() = default;
  GC_INLINE bfloat16(float x) : bits(pack(x, 0)) {}
  GC_INLINE explicit operator float() const { return low(bits); }

  static GC_INLINE uint32_t pack(float low, float high) { return to_bfloat16_pair(low, high); }
  static GC_INLINE float low(uint32_t pair) { return __uint_as_float(pair << 16); }
  static GC_INLINE float high(uint32_t pair) { return __uint_as_float(pair & 0xffff0000u); }
};

template <typename T> constexpr bool is_half = is_same<T, float16> || is_same<T, bfloat16>;

template <typename T> struct Widened { using Type = T; };
template <> struct Widened<float16> { using Type = float; };
template <> struct Widened<bfloat16> { using Type = float; };
template <typename T> using Wide = typename Widened<T>::Type;

template <typename T, typename From>
GC_INLINE T bit_cast(From x) {
  T same;
  __builtin_memcpy(&same, &x, sizeof x);
  return same;
}

// The signed integer of so many bits that begins at bit `shift` of a word.
template <int Bits>
GC_INLINE float signed_field(uint32_t word, int shift) { return float(int32_t(word << (32 - Bits - shift)) >> (32 - Bits)); }

GC_INLINE float signed_field4(uint32_t word, int shift) { return signed_field<4>(word, shift); }
GC_INLINE float signed_field8(uint32_t word, int shift) { return signed_field<8>(word, shift); }

// x rounded to T, as it is held in a register.
template <typename T, typename From>
GC_INLINE Wide<T> cast(From x) {
  if constexpr (is_same<T, float16> && is_same<From, double>) {
    return from_float16(to_float16(x));  // by way of float it would round twice
  } else if constexpr (is_same<T, bfloat16> && is_same<From, double>) {
    // Rounding to an odd float first keeps the second rounding right.
    const float nearest = float(x);
    const uint32_t toward_zero = __float_as_uint(nearest) - (x < 0 ? nearest < x : nearest > x);
    return cast<T>(nearest == x || x != x ? nearest : __uint_as_float(toward_zero | 1));
  } else if constexpr (is_same<T, bfloat16>) {
    return __uint_as_float(T::pack(0, float(x)));
  } else if constexpr (is_half<T>) {
    return float(T(float(x)));
  } else if constexpr (is_float<From> && sizeof(T) < 4 && !is_same<T, bool>) {
    return T(int(x));  // wraps, as NumPy does
  } else {
    return T(x);
  }
}

}  // namespace gc
