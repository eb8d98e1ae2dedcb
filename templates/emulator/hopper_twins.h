// The functions of include/hopper.cuh, for a CPU. The GPU suite holds both to the same results.
#pragma once

#include "tensor_arithmetic.h"

namespace emulator {

// The 128-byte swizzle: chunks of 16 bytes trade places within each row of 128, by the row's address.
inline uint32_t swizzled(uint32_t address) { return address ^ (address >> 7 & 7) << 4; }

}  // namespace emulator

namespace gc {

// graphc/runtime/emulator.py fills it in. Strides are in bytes.
struct TensorMap {
  const char* address;
  int64_t itemsize, length, rows, matrices, stacks, pitch, matrix_stride, stack_stride;
  int64_t lower[2], upper[2], steps[2];  // in im2col mode
};

struct Mbarrier {
  unsigned phases;  // that have ended
  int words : 16;  // of 8 bytes, that are still to come
  unsigned arrivals : 8, pending : 8;

  void change(int arriving, int further_bytes) {
    if (arriving > pending) emulator::fail("a barrier has had too many arrivals");
    pending -= arriving, words += further_bytes / 8;
    if (pending == 0 && words == 0) pending = arrivals, ++phases;
  }
};

inline void mbarrier_init(Mbarrier* barrier, unsigned arrivals) { *barrier = {0, 0, arrivals, arrivals}; }
inline void mbarrier_invalidate(Mbarrier* barrier) { *barrier = {}; }
inline void fence_barrier_init() {}
inline void sync_cluster_relaxed() { sync_cluster(); }
inline void mbarrier_arrive_expect_tx(Mbarrier* barrier, int bytes) { barrier->change(1, bytes); }
inline void mbarrier_arrive(Mbarrier* barrier) { barrier->change(1, 0); }
inline void cp_async_mbarrier_arrive(Mbarrier* barrier) { mbarrier_arrive(barrier); }
inline void fence_proxy_async() {}

template <typename T>
T* in_block(int rank, T* own) {
  return reinterpret_cast<T*>(emulator::shared_of(rank) + shared_address(own));
}

inline void st_async(int rank, uint64_t* to, uint64_t word, Mbarrier* barrier) {
  *in_block(rank, to) = word;
  in_block(rank, barrier)->change(0, -8);
}

inline void mbarrier_arrive_remote(Mbarrier* barrier, int rank) { mbarrier_arrive(in_block(rank, barrier)); }

inline void mbarrier_wait(Mbarrier* barrier, int phase) {
  while (barrier->phases % 2 == phase) emulator::wait_for_change(&barrier->phases);
}

// Fills a box. `row(y)` gives the start of each of its rows in memory, or null.
template <int Multicast, typename Row>
void fill_box(void* to, const TensorMap& map, int box_x, Mbarrier* barrier, Row row) {
  expect_aligned(map.address + (map.pitch | map.matrix_stride | map.stack_stride) % 16, 16);
  if (shared_address(to) % 1024) emulator::fail("a box is misaligned");
  for (int rank = 0; rank < Multicast; ++rank) {
    unsigned char* const memory = Multicast > 1 ? emulator::shared_of(rank) : shared<unsigned char>();
    for (int y = 0; y < 64; ++y) {
      const char* const from = row(y);
      for (int byte = 0; byte < 128; byte += map.itemsize) {
        const int64_t x = box_x + byte / map.itemsize;
        uint32_t bits = 0;
        if (from && x < map.length) __builtin_memcpy(&bits, from + x * map.itemsize, map.itemsize);
        const bool rounds = map.itemsize == 4 && (bits & 0x7fffffff) < 0x7f800000;
        if (rounds) bits = (bits + 0xfff + (bits >> 13 & 1)) & 0xffffe000;
        __builtin_memcpy(memory + emulator::swizzled(shared_address(to) + y * 128 + byte), &bits, map.itemsize);
      }
    }
    reinterpret_cast<Mbarrier*>(memory + shared_address(barrier))->change(0, -64 * 128);
  }
}

template <int Multicast>
void tma_load(void* to, const TensorMap& map, int box_x, int box_y, int matrix, Mbarrier* barrier) {
  fill_box<Multicast>(to, map, box_x, barrier, [&](int y) {
    const bool is_inside = box_y + y < map.rows && matrix < map.matrices;
    return is_inside ? map.address + matrix * map.matrix_stride + (box_y + y) * map.pitch : nullptr;
  });
}

template <int Multicast>
void tma_load_im2col(void* to, const TensorMap& map, int channel, int x, int y, int image, int tap_x, int tap_y, Mbarrier* barrier) {
  const int64_t across = (map.rows - 1 + map.upper[0] - map.lower[0]) / map.steps[0] + 1;
  const int64_t down = (map.matrices - 1 + map.upper[1] - map.lower[1]) / map.steps[1] + 1;
  const int64_t first = (image * down + (y - map.lower[1]) / map.steps[1]) * across + (x - map.lower[0]) / map.steps[0];
  fill_box<Multicast>(to, map, channel, barrier, [&](int n) {
    const int64_t window = first + n, stack = window / across / down;
    const int64_t column = map.lower[0] + window % across * map.steps[0] + tap_x;
    const int64_t row = map.lower[1] + window / across % down * map.steps[1] + tap_y;
    const bool is_inside = column >= 0 && column < map.rows && row >= 0 && row < map.matrices && stack < map.stacks;
    return is_inside ? map.address + stack * map.stack_stride + row * map.matrix_stride + column * map.pitch : nullptr;
  });
}

inline void tma_load(void* to, TensorMap map, int box_x, int box_y, int matrix, int stack, Mbarrier* barrier) {
  if (stack >= map.stacks) emulator::fail("a box lies outside its stacks");
  map.address += stack * map.stack_stride;
  tma_load<1>(to, map, box_x, box_y, matrix, barrier);
}

template <int Count> void warpgroup_reg_dealloc() {}
template <int Count> void warpgroup_reg_alloc() {}
inline void wgmma_fence() {}
inline void wgmma_commit() {}
template <int Pending> void wgmma_wait() { __syncwarp(); }
template <typename Register, int Count> void fence_operand(Register (&)[Count]) {}

template <typename T, bool Trans>
void read_along_k(float* values, uint64_t descriptor, int mn) {
  const auto field = [&](int shift) { return uint32_t(descriptor >> shift & 0x3fff) * 16; };
  for (int k = 0; k < 32 / sizeof(T); ++k) {
    const uint32_t offset = Trans ? mn / 64 * field(16) + mn % 64 * 2 + k / 8 * field(32) + k % 8 * 128
                                  : mn / 8 * field(32) + mn % 8 * 128 + k * sizeof(T);
    values[k] = emulator::operand<T>(shared<char>() + emulator::swizzled(field(0) + offset));
  }
}

template <typename T, bool TransB, int Count>
void accumulate_rows(float (&acc)[Count], const float (&a_rows)[2][16], uint64_t b, bool accumulates) {
  float b_column[16];
  for (int x = 0; x < Count / 2; ++x) {
    read_along_k<T, TransB>(b_column, b, x / 2 * 8 + threadIdx.x % 4 * 2 + x % 2);
    for (int y = 0; y < 2; ++y) {
      float& sum = acc[x / 2 * 4 + 2 * y + x % 2];
      double exact = accumulates ? sum : 0;
      for (int k = 0; k < 32 / sizeof(T); ++k) exact += double(a_rows[y][k]) * b_column[k];
      sum = emulator::rounded<float>(exact);
    }
  }
}

template <typename T, bool TransA, bool TransB, int Count>
void wgmma_ss(float (&acc)[Count], uint64_t a, uint64_t b, bool accumulates) {
  static_assert(is_half<T> || !(TransA || TransB), "only 16-bit operands can be MN-major");
  float a_rows[2][16];
  for (int y = 0; y < 2; ++y) read_along_k<T, TransA>(a_rows[y], a, threadIdx.x / 32 % 4 * 16 + threadIdx.x % 32 / 4 + 8 * y);
  accumulate_rows<T, TransB>(acc, a_rows, b, accumulates);
}

template <typename T, int Count>
void wgmma_rs(float (&acc)[Count], const uint32_t* a, uint64_t b) {
  const auto lanes = reinterpret_cast<const T* const*>(emulator::exchange(uintptr_t(a)));
  float a_rows[2][16];
  for (int n = 0; n < 32; ++n) {
    const int y = n / 16, k = n % 16;
    a_rows[y][k] = float(lanes[threadIdx.x % 32 / 4 * 4 + k % 8 / 2][k / 8 * 4 + 2 * y + k % 2]);
  }
  accumulate_rows<T, true>(acc, a_rows, b, true);
}

}  // namespace gc
