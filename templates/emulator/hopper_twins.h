// The functions of include/hopper.cuh, for a CPU. The GPU suite holds both to the same results.
#pragma once

#include "tensor_arithmetic.h"

namespace emulator {

// Pieces of 16 bytes trade places within each line of 128, according to the line's address.
inline uint32_t swizzled(uint32_t address) { return address ^ (address >> 7 & 7) << 4; }

}  // namespace emulator

namespace gc {

// graphc/runtime/emulator.py fills it in. Strides are in bytes.
struct TensorMap {
  const char* address;
  int64_t itemsize, length, lines, matrices, stacks, pitch, matrix_stride, stack_stride;
};

struct Barrier {
  unsigned phase;
  int words : 16;  // of 8 bytes, that are still to come
  unsigned arrivals : 8, pending : 8;

  void change(int arriving, int further_bytes) {
    if (arriving > pending) emulator::fail("a barrier has had too many arrivals");
    pending -= arriving, words += further_bytes / 8;
    if (pending == 0 && words == 0) pending = arrivals, ++phase;
  }
};

inline void initialize(Barrier* barrier, unsigned arrivals) { *barrier = {0, 0, arrivals, arrivals}; }
inline void publish_barriers() {}
inline void meet_cluster() { sync_cluster(); }
inline void arrive_expecting(Barrier* barrier, int bytes) { barrier->change(1, bytes); }
inline void arrive(Barrier* barrier) { barrier->change(1, 0); }
inline void arrive_after_copies(Barrier* barrier) { arrive(barrier); }
inline void show_copies_to_products() {}

template <typename T>
T* in_block(int rank, T* own) {
  return reinterpret_cast<T*>(emulator::shared_of(rank) + shared_address(own));
}

inline void send(int rank, uint64_t* to, uint64_t word, Barrier* barrier) {
  *in_block(rank, to) = word;
  in_block(rank, barrier)->change(0, -8);
}

inline void arrive_at(Barrier* barrier, int rank) { arrive(in_block(rank, barrier)); }

inline void wait(Barrier* barrier, int parity) {
  while (barrier->phase % 2 == parity) emulator::wait_for_change(&barrier->phase);
}

template <int Blocks>
void load_box(void* to, const TensorMap& map, int at, int line, int matrix, Barrier* barrier) {
  expect_aligned(map.address + (map.pitch | map.matrix_stride) % 16, 16);
  if (shared_address(to) % 1024) emulator::fail("a box is misaligned");
  for (int rank = 0; rank < Blocks; ++rank) {
    unsigned char* const memory = Blocks > 1 ? emulator::shared_of(rank) : shared<unsigned char>();
    for (int byte = 0; byte < 64 * 128; byte += map.itemsize) {
      const int64_t x = at + byte % 128 / map.itemsize, y = line + byte / 128;
      const char* const from = map.address + matrix * map.matrix_stride + y * map.pitch + x * map.itemsize;
      uint32_t bits = 0;
      if (x < map.length && y < map.lines && matrix < map.matrices) __builtin_memcpy(&bits, from, map.itemsize);
      const bool rounds = map.itemsize == 4 && (bits & 0x7fffffff) < 0x7f800000;
      if (rounds) bits = (bits + 0xfff + (bits >> 13 & 1)) & 0xffffe000;
      __builtin_memcpy(memory + emulator::swizzled(shared_address(to) + byte), &bits, map.itemsize);
    }
    reinterpret_cast<Barrier*>(memory + shared_address(barrier))->change(0, -64 * 128);
  }
}

inline void load_box(void* to, TensorMap map, int at, int line, int matrix, int stack, Barrier* barrier) {
  if (stack >= map.stacks) emulator::fail("a box lies outside its stacks");
  map.address += stack * map.stack_stride;
  load_box<1>(to, map, at, line, matrix, barrier);
}

template <int Count> void give_up_registers() {}
template <int Count> void take_registers() {}
inline void begin_products() {}
inline void commit_products() {}
template <int Pending> void wait_for_products() { __syncwarp(); }
template <typename Register, int Count> void pin(Register (&)[Count]) {}

template <typename T, bool Turned>
void read_line(float* values, uint64_t descriptor, int position) {
  const auto field = [&](int shift) { return uint32_t(descriptor >> shift & 0x3fff) * 16; };
  for (int k = 0; k < 32 / sizeof(T); ++k) {
    const uint32_t offset = Turned ? position / 64 * field(16) + position % 64 * 2 + k / 8 * field(32) + k % 8 * 128
                                   : position / 8 * field(32) + position % 8 * 128 + k * sizeof(T);
    values[k] = emulator::operand<T>(shared<char>() + emulator::swizzled(field(0) + offset));
  }
}

template <typename T, bool TurnsB, int Count>
void add_rows(float (&sums)[Count], const float (&left)[2][16], uint64_t b, bool adds) {
  float right[16];
  for (int x = 0; x < Count / 2; ++x) {
    read_line<T, TurnsB>(right, b, x / 2 * 8 + threadIdx.x % 4 * 2 + x % 2);
    for (int y = 0; y < 2; ++y) {
      float& sum = sums[x / 2 * 4 + 2 * y + x % 2];
      double exact = adds ? sum : 0;
      for (int k = 0; k < 32 / sizeof(T); ++k) exact += double(left[y][k]) * right[k];
      sum = emulator::rounded<float>(exact);
    }
  }
}

template <typename T, bool TurnsA, bool TurnsB, int Count>
void wgmma(float (&sums)[Count], uint64_t a, uint64_t b, bool adds) {
  static_assert(is_half<T> || !(TurnsA || TurnsB), "only 16-bit operands can be turned");
  float left[2][16];
  for (int y = 0; y < 2; ++y) read_line<T, TurnsA>(left[y], a, threadIdx.x / 32 % 4 * 16 + threadIdx.x % 32 / 4 + 8 * y);
  add_rows<T, TurnsB>(sums, left, b, adds);
}

template <typename T, int Count>
void wgmma_from_registers(float (&sums)[Count], const uint32_t* a, uint64_t b) {
  const auto lanes = reinterpret_cast<const T* const*>(emulator::exchange(uintptr_t(a)));
  float left[2][16];
  for (int n = 0; n < 32; ++n) {
    const int y = n / 16, k = n % 16;
    left[y][k] = float(lanes[threadIdx.x % 32 / 4 * 4 + k % 8 / 2][k / 8 * 4 + 2 * y + k % 2]);
  }
  add_rows<T, true>(sums, left, b, true);
}

}  // namespace gc
