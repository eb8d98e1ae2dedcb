// Runs a kernel on the CPU: one block at a time, each of its threads a fiber.
//
// A fiber runs until it waits at a barrier, so a missing barrier shows as a wrong result. Some
// show in only one order of the threads, so the order alternates between blocks and launches.
#include <stdint.h>
#include <string.h>

#include <memory>
#include <vector>

#include "cuda.h"

#if defined(__x86_64__) && defined(__linux__)

// swapcontext makes a system call at every switch, and is thirty times slower than this.
using Context = void*;
extern "C" void switch_stacks(Context* save, Context load);
asm(R"(
  .text
  .globl switch_stacks
  .hidden switch_stacks
switch_stacks:
  push %rbx; push %rbp; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbp; pop %rbx
  ret
)");

static void prepare(Context& context, char* stack, size_t size, void (*entry)()) {
  // Six registers to pop, the address to return to, and a slot that aligns the entry's frame.
  void** const frame = reinterpret_cast<void**>(stack + size) - 8;
  frame[6] = reinterpret_cast<void*>(entry);
  context = frame;
}

static void switch_to(Context& from, Context& to) { switch_stacks(&from, to); }

#else

#define _XOPEN_SOURCE 700
#include <ucontext.h>
using Context = ucontext_t;

static void prepare(Context& context, char* stack, size_t size, void (*entry)()) {
  getcontext(&context);
  context.uc_stack.ss_sp = stack;
  context.uc_stack.ss_size = size;
  makecontext(&context, entry, 0);
}

static void switch_to(Context& from, Context& to) { swapcontext(&from, &to); }

#endif

namespace emulator {

__thread Running running;

namespace {

using Entry = void (*)(void* const* arguments);

constexpr size_t stack_bytes = 64 << 10;
constexpr size_t fence_bytes = 256;
constexpr unsigned char poison = 0xff;  // a NaN in every float type

struct Barrier {
  int expected = 0, arrived = 0;
  unsigned phase = 0;
};

struct Fiber {
  Context context;
  const Barrier* awaited;
  unsigned awaited_phase;
  bool is_done;
};

struct Warp {
  Barrier barrier;
  uint64_t offers[2][32];  // a fast lane can be one exchange ahead of a slow one
};

struct Block {
  Entry entry;
  void* const* arguments;
  Context scheduler;
  Barrier barrier;
  std::vector<Fiber> fibers;
  std::vector<Warp> warps;
  const char* failure = nullptr;
};

__thread Block* block;

void yield() { switch_to(block->fibers[running.thread.x].context, block->scheduler); }

void release_if_complete(Barrier& barrier) {
  if (barrier.arrived > 0 && barrier.arrived == barrier.expected) {
    barrier.arrived = 0;
    ++barrier.phase;
  }
}

// The last to arrive yields too, so that the threads always resume in the scheduler's order.
void wait_at(Barrier& barrier) {
  Fiber& fiber = block->fibers[running.thread.x];
  fiber.awaited = &barrier;
  fiber.awaited_phase = barrier.phase;
  ++barrier.arrived;
  release_if_complete(barrier);
  yield();
}

void run_thread() {
  block->entry(block->arguments);
  block->fibers[running.thread.x].is_done = true;
  --block->barrier.expected;  // as on a GPU, a thread that has left is not waited for
  release_if_complete(block->barrier);
  yield();
}

// Runs one warp as far as it can go alone, which is the schedule likeliest to expose a race.
int run_warp(int warp, bool is_reversed) {
  int resumed = 0;
  for (int before = -1; resumed > before && !block->failure;) {
    before = resumed;
    for (int n = 0; n < 32; ++n) {
      running.thread.x = warp * 32 + (is_reversed ? 31 - n : n);
      Fiber& fiber = block->fibers[running.thread.x];
      if (fiber.is_done || (fiber.awaited && fiber.awaited->phase == fiber.awaited_phase)) continue;
      switch_to(block->scheduler, fiber.context);
      ++resumed;
    }
  }
  return resumed;
}

void run_block(char* stacks, bool is_reversed) {
  const int threads = block->fibers.size(), warps = block->warps.size();
  block->barrier = {threads};
  for (Warp& warp : block->warps) warp.barrier = {32};
  for (int thread = 0; thread < threads; ++thread) {
    Fiber& fiber = block->fibers[thread];
    fiber.awaited = nullptr;
    fiber.is_done = false;
    // Staggered, or the tops of all the stacks would share a few cache sets.
    const size_t size = stack_bytes - thread % 64 * 64;
    prepare(fiber.context, stacks + thread * stack_bytes, size, run_thread);
  }
  while (block->barrier.expected > 0 && !block->failure) {
    int resumed = 0;
    for (int n = 0; n < warps; ++n) resumed += run_warp(is_reversed ? warps - 1 - n : n, is_reversed);
    if (resumed == 0 && !block->failure) block->failure = "threads wait at a barrier for ever";
  }
}

}  // namespace

void wait_for_block() { wait_at(block->barrier); }

const uint64_t* exchange(uint64_t offered) {
  Warp& warp = block->warps[running.thread.x / 32];
  uint64_t* const offers = warp.offers[warp.barrier.phase % 2];
  offers[running.thread.x % 32] = offered;
  wait_at(warp.barrier);
  return offers;
}

void fail(const char* why) {
  block->failure = why;
  block->fibers[running.thread.x].is_done = true;
  yield();
}

// Returns null, or what went wrong.
extern "C" const char* launch(Entry entry, void* const* arguments, int blocks, int threads,
                              int shared_bytes, int parity) {
  static thread_local std::unique_ptr<char[]> stacks(new char[1024 * stack_bytes]);
  std::vector<unsigned char> shared(shared_bytes + fence_bytes);
  const std::vector<unsigned char> fence(fence_bytes, poison);
  Block current = {entry, arguments};
  current.fibers.resize(threads);
  current.warps.resize(threads / 32);
  block = &current;
  running.shared = shared.data();
  for (int n = 0; n < blocks && !current.failure; ++n) {
    running.block.x = parity ? blocks - 1 - n : n;
    memset(shared.data(), poison, shared.size());
    run_block(stacks.get(), (running.block.x + parity) % 2);
    if (memcmp(&shared[shared_bytes], fence.data(), fence_bytes)) {
      return "a store went past the end of shared memory";
    }
  }
  return current.failure;
}

}  // namespace emulator
