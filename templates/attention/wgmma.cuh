// The engine of attention on Hopper. A producer has the copy engine fill two rings, one with the
// block's own rows and one with the others. While one warpgroup exponentiates, the other multiplies.
#pragma once

#include "attention/attention.cuh"
#include "pipeline.cuh"

namespace gc {

// Of a head's `Size`, only `Depth` is not padding. `Owned` counts the arrays of which it owns rows.
template <typename T, int Rows, int Step, int Size, int Depth, int Owned, int OwnSlots, int Slots>
class WarpgroupAttention {
  static constexpr int warps = Rows / 16, own_bytes = Rows * Size * 2, tile_bytes = Step * Size * 2;

 public:
  using Sum = float;
  static constexpr int step = Step, size = Size;

  template <typename Shares, typename Work>
  static GC_INLINE void run(Shares shares, const TensorMap& own0, const TensorMap& own1,
                            const TensorMap& other0, const TensorMap& other1, Work work) {
    if (threadIdx.x < OwnSlots + Slots) {
      initialize(full(threadIdx.x), 1);
      initialize(empty(threadIdx.x), warps);
      if (threadIdx.x < 2) initialize(turn(threadIdx.x), 4);
      publish_barriers();
    }
    __syncthreads();
    WarpgroupAttention engine;
    if (engine.warp_ < 0) {
      give_up_registers<24>();
      if (threadIdx.x == 0) shares([&](const auto& share) { engine.produce(share, own0, own1, other0, other1); });
    } else {
      take_registers<240>();
      shares([&](const auto& share) { work(engine, share); });
    }
  }

  GC_INLINE int warp() const { return warp_; }
  GC_INLINE void* strip() const { return tile(Slots) + warp_ * strip_bytes; }

  template <typename Share>
  GC_INLINE void enter(const Share&) {
    own_.advance();
    wait(full(Slots + own_.stage), own_.parity);
  }

  GC_INLINE void leave() const { release(Slots + own_.stage); }

  // The tiles of the two other arrays come in turns.
  template <int Array, typename Share>
  GC_INLINE int take(const Share&, int) {
    other_.advance();
    wait(full(other_.stage), other_.parity);
    return other_.stage;
  }

  // Ping-pong: the warpgroups take turns to exponentiate, or they would fall into step, and
  // leave the tensor cores idle together.
  template <typename... Registers>
  GC_INLINE void begin_turn(Registers&... registers) {
    wait(turn(warp_ / 4), turns_++ % 2 ^ (warp_ < 4));
    (pin(registers), ...);
  }

  template <typename... Registers>
  GC_INLINE void end_turn(Registers&... registers) const {
    (pin(registers), ...);
    if (threadIdx.x % 32 == 0) arrive(turn(1 - warp_ / 4));
  }

  static GC_INLINE void release(int slot) {
    if (threadIdx.x % 32 == 0) arrive(empty(slot));
  }

  template <int Array>
  GC_INLINE void start_scores(float (&scores)[Step / 2], int slot) const {
    const uint64_t rows = describe(own(Array) + warp_ / 4 * box_bytes), columns = describe(tile(slot));
    begin_products();
    unrolled<(Depth + 15) / 16>([&](int k) {
      wgmma<T, false, false>(scores, rows + (k / 4 * Rows * 8 + k % 4 * 2), columns + (k / 4 * Step * 8 + k % 4 * 2), k > 0);
    });
    commit_products();
  }

  static GC_INLINE auto weights(const float (&scores)[Step / 2]) { return PackedWeights<T, Step / 2>(scores); }

  static GC_INLINE void start_sums(float (&sums)[Size / 2], PackedWeights<T, Step / 2>& weights, int slot) {
    const uint64_t lines = describe(tile(slot), Step * 128);
    pin(sums), pin(weights.words);
    begin_products();
    unrolled<Step / 16>([&](int k) { wgmma_from_registers<T>(sums, weights.words + 4 * k, lines + k * 128); });
    commit_products();
  }

  // Until no more than `Pending` are under way, none of which uses the `registers`.
  template <int Pending, typename... Registers>
  static GC_INLINE void await(Registers&... registers) {
    wait_for_products<Pending>();
    (pin(registers), ...);
  }

 private:
  GC_INLINE char* own(int array) const { return shared<char>() + (own_.stage * Owned + array) * own_bytes; }
  static GC_INLINE char* tile(int slot) { return shared<char>() + OwnSlots * Owned * own_bytes + slot * tile_bytes; }
  static GC_INLINE Barrier* full(int slot) { return reinterpret_cast<Barrier*>(tile(Slots) + warps * strip_bytes) + slot; }
  static GC_INLINE Barrier* empty(int slot) { return full(OwnSlots + Slots + slot); }
  static GC_INLINE Barrier* turn(int warpgroup) { return empty(OwnSlots + Slots + warpgroup); }

  template <typename Share>
  GC_INLINE void produce(const Share& share, const TensorMap& own0, const TensorMap& own1,
                         const TensorMap& other0, const TensorMap& other1) {
    Barrier* const ready = claim(own_, Slots, Owned * own_bytes);
    unrolled<Owned>([&](int n) { load<Rows>(own(n), n ? own1 : own0, share.batch, share.head, share.first, ready); });
#pragma unroll 1
    for (int n = 0; n < 2 * share.steps(); ++n) {
      Barrier* const arrived = claim(other_, 0, tile_bytes);
      load<Step>(tile(other_.stage), n % 2 ? other1 : other0, share.batch, share.other_head(n / 2), share.other_first(n / 2), arrived);
    }
  }

  template <int Stages>
  static GC_INLINE Barrier* claim(Cursor<Stages>& cursor, int first_slot, int bytes) {
    cursor.advance();
    wait(empty(first_slot + cursor.stage), cursor.parity ^ 1);
    arrive_expecting(full(first_slot + cursor.stage), bytes);
    return full(first_slot + cursor.stage);
  }

  // A tile is all its lines' first 128 bytes, and then their second.
  template <int Lines>
  static GC_INLINE void load(char* to, const TensorMap& map, int batch, int head, int first, Barrier* barrier) {
    unrolled<Lines / 64 * Size / 64>([&](int n) {
      load_box(to + n * box_bytes, map, n / (Lines / 64) * 64, first + n % (Lines / 64) * 64, head, batch, barrier);
    });
  }

  const int warp_ = uniform_warp() - 4;
  unsigned turns_ = 0;
  Cursor<OwnSlots> own_;
  Cursor<Slots> other_;
};

}  // namespace gc
