// Runs a kernel on the CPU: one cluster of blocks at a time, each of its threads a fiber. A grid
// whose blocks wait for each other runs as one cluster.
//
// A fiber runs until it waits at a barrier, so a missing barrier shows as a wrong result. Some
// show in only one order of the threads, so the order alternates between blocks and launches.
#include <stdint.h>
#include <string.h>

#include <memory>
#include <vector>

#include "cuda.h"
#include "guards.h"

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
  const unsigned* awaited;  // it sleeps while this holds `seen`
  unsigned seen;
  bool is_done;
};

struct Warp {
  Barrier barrier;
  uint64_t offers[2][32];  // a fast lane can be one exchange ahead of a slow one
};

struct Block {
  Barrier barrier;
  std::vector<Fiber> fibers;
  std::vector<Warp> warps;
  std::vector<unsigned char> shared;
};

struct Cluster {
  Entry entry;
  void* const* arguments;
  Context scheduler;
  Barrier barrier;
  std::vector<Block> blocks;
  const char* failure = nullptr;
  size_t guarded_arguments = 0;
  bool guards_inner_buffers = false;
};

__thread Cluster* cluster;
__thread Block* block;

// Launches take turns, since a process has only one handler for a signal.
GuardedBuffers guarded;
const CatchingFaults* catching;
constexpr int kept_stacks = 1024;  // fresh ones would fault in a page for each thread
alignas(16) char usual_stacks[kept_stacks * stack_bytes];

void on_fault(int) {
  if (cluster) fail("it read or wrote outside its buffers");
  catching->stop();  // the fault is another thread's, and comes again
}

Fiber& own_fiber() { return block->fibers[running.thread.x]; }

void yield() { switch_to(own_fiber().context, cluster->scheduler); }

void release_if_complete(Barrier& barrier) {
  if (barrier.arrived > 0 && barrier.arrived == barrier.expected) {
    barrier.arrived = 0;
    ++barrier.phase;
  }
}

// The last to arrive yields too, so that the threads always resume in the scheduler's order.
void wait_at(Barrier& barrier) {
  own_fiber().awaited = &barrier.phase;
  own_fiber().seen = barrier.phase;
  ++barrier.arrived;
  release_if_complete(barrier);
  yield();
}

void run_thread() {
  cluster->entry(cluster->arguments);
  own_fiber().is_done = true;
  for (Barrier* barrier : {&block->barrier, &cluster->barrier}) {
    --barrier->expected;  // as on a GPU, a thread that has left is not waited for
    release_if_complete(*barrier);
  }
  yield();
}

// Runs one warp as far as it can go alone, which is the schedule likeliest to expose a race.
int run_warp(int warp, bool is_reversed) {
  int resumed = 0;
  for (int before = -1; resumed > before;) {
    before = resumed;
    for (int n = 0; n < 32 && !cluster->failure; ++n) {
      running.thread.x = warp * 32 + (is_reversed ? 31 - n : n);
      Fiber& fiber = own_fiber();
      if (fiber.is_done || (fiber.awaited && *fiber.awaited == fiber.seen)) continue;
      switch_to(cluster->scheduler, fiber.context);
      ++resumed;
    }
  }
  return resumed;
}

void reset(Block& fresh, char* stacks) {
  const int threads = fresh.fibers.size();
  memset(fresh.shared.data(), poison, fresh.shared.size());
  fresh.barrier = {threads};
  for (Warp& warp : fresh.warps) warp.barrier = {32};
  for (int thread = 0; thread < threads; ++thread) {
    Fiber& fiber = fresh.fibers[thread];
    fiber.awaited = nullptr;
    fiber.is_done = false;
    // Staggered, or the tops of all the stacks would share a few cache sets.
    const size_t size = stack_bytes - thread % 64 * 64;
    prepare(fiber.context, stacks + thread * stack_bytes, size, run_thread);
  }
}

void run_cluster(int first_block, bool is_reversed) {
  const int per_block = cluster->blocks[0].warps.size(), warps = cluster->blocks.size() * per_block;
  cluster->barrier = {32 * warps};
  while (cluster->barrier.expected > 0 && !cluster->failure) {
    int resumed = 0;
    for (int n = 0; n < warps; ++n) {
      const int warp = is_reversed ? warps - 1 - n : n, rank = warp / per_block;
      block = &cluster->blocks[rank];
      running.block.x = first_block + rank;
      running.shared = block->shared.data();
      resumed += run_warp(warp % per_block, is_reversed);
    }
    if (resumed == 0 && !cluster->failure) cluster->failure = "threads wait at a barrier for ever";
  }
}

}  // namespace

void wait_for_block() { wait_at(block->barrier); }
void wait_for_cluster() { wait_at(cluster->barrier); }

void wait_for_change(const unsigned* word) {
  own_fiber().awaited = word;
  own_fiber().seen = *word;
  yield();
}

unsigned char* shared_of(int rank) {
  if (cluster->blocks[rank].barrier.expected == 0) fail("a block that has ended was reached into");
  return cluster->blocks[rank].shared.data();
}

const uint64_t* exchange(uint64_t offered) {
  Warp& warp = block->warps[running.thread.x / 32];
  uint64_t* const offers = warp.offers[warp.barrier.phase % 2];
  offers[running.thread.x % 32] = offered;
  wait_at(warp.barrier);
  return offers;
}

void fail(const char* why) {
  cluster->failure = why;
  own_fiber().is_done = true;
  yield();
}

// Only in every other launch, since moving these apart would hide an overlap between them.
void* inner_buffer(void* address, int64_t nbytes) {
  if (!cluster->guards_inner_buffers) return address;
  char* const original = static_cast<char*>(address);
  if (char* const found = guarded.find(original, cluster->guarded_arguments)) return found;
  char* const copy = guarded.copy_of(original, nbytes, true);
  return copy ? copy : original;
}

// Where the next launch is to find these bytes, or null if there is no memory.
extern "C" char* guard(char* original, size_t nbytes, int parity) { return guarded.copy_of(original, nbytes, !parity); }

// Returns null, or what went wrong.
extern "C" const char* launch(Entry entry, void* const* arguments, int blocks, int together,
                              int threads, int shared_bytes, int parity) {
  const bool is_large = together * threads > kept_stacks;
  const std::unique_ptr<char[]> more_stacks(is_large ? new char[together * threads * stack_bytes] : nullptr);
  char* const stacks = is_large ? more_stacks.get() : usual_stacks;
  const std::vector<unsigned char> fence(fence_bytes, poison);
  Cluster current = {entry, arguments};
  current.blocks.assign(together, {{}, std::vector<Fiber>(threads), std::vector<Warp>(threads / 32),
                                   std::vector<unsigned char>(shared_bytes + fence_bytes)});
  current.guarded_arguments = guarded.count();
  current.guards_inner_buffers = !parity;
  const CatchingFaults faults(on_fault);
  cluster = &current, catching = &faults;
  for (int n = 0; n < blocks && !current.failure; n += together) {
    for (int rank = 0; rank < together; ++rank) {
      reset(current.blocks[rank], stacks + rank * threads * stack_bytes);
    }
    const int first = parity ? blocks - together - n : n;
    run_cluster(first, (first / together + parity) % 2);
    for (const Block& each : current.blocks) {
      if (memcmp(&each.shared[shared_bytes], fence.data(), fence_bytes)) {
        current.failure = "a store went past the end of shared memory";
      }
    }
  }
  cluster = nullptr;
  return guarded.restore() ? current.failure : "it wrote outside its buffers";
}

}  // namespace emulator
