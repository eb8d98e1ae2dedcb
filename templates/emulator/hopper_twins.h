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
  int64_t itemsize, length, lines, matrices, pitch, matrix_stride;
};

struct Barrier {
  unsigned phase;
  int bytes : 20;
  unsigned arrivals : 6, pending : 6;

  void change(int arriving, int further_bytes) {
    if (arriving > pending) emulator::fail("a barrier has had too many arrivals");
    pending -= arriving, bytes += further_bytes;
    if (pending == 0 && bytes == 0) pending = arrivals, ++phase;
  }
};

inline void initialize(Barrier* barrier, unsigned arrivals) { *barrier = {0, 0, arrivals, arrivals}; }
inline void publish_barriers() {}
inline void arrive_expecting(Barrier* barrier, int bytes) { barrier->change(1, bytes); }
inline void arrive(Barrier* barrier) { barrier->change(1, 0); }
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

template <int Count> void give_up_registers() {}
template <int Count> void take_registers() {}
inline void begin_products() {}
inline void commit_products() {}
template <int Pending> void wait_for_products() { __syncwarp(); }
template <int Count> void pin(float (&)[Count]) {}

template <typename T, bool Turned>
void read_line(float* values, uint64_t descriptor, int position) {
  const auto field = [&](int shift) { return uint32_t(descriptor >> shift & 0x3fff) * 16; };
  for (int k = 0; k < 32 / sizeof(T); ++k) {
    const uint32_t offset = Turned ? position / 64 * field(16) + position % 64 * 2 + k / 8 * field(32) + k % 8 * 128
                                   : position / 8 * field(32) + position % 8 * 128 + k * sizeof(T);
    values[k] = emulator::operand<T>(shared<char>() + emulator::swizzled(field(0) + offset));
  }
}

template <typename T, bool TurnsA, bool TurnsB, int Count>
void wgmma(float (&sums)[Count], uint64_t a, uint64_t b, bool adds) {
  static_assert(is_half<T> || !(TurnsA || TurnsB), "only 16-bit operands can be turned");
  const int lane = threadIdx.x % 32, row = threadIdx.x / 32 % 4 * 16 + lane / 4;
  float left[2][16], right[16];
  for (int y = 0; y < 2; ++y) read_line<T, TurnsA>(left[y], a, row + 8 * y);
  for (int x = 0; x < Count / 2; ++x) {
    read_line<T, TurnsB>(right, b, x / 2 * 8 + lane % 4 * 2 + x % 2);
    for (int y = 0; y < 2; ++y) {
      float& sum = sums[x / 2 * 4 + 2 * y + x % 2];
      double exact = adds ? sum : 0;
      for (int k = 0; k < 32 / sizeof(T); ++k) exact += double(left[y][k]) * right[k];
      sum = emulator::rounded<float>(exact);
    }
  }
}

}  // namespace gc
