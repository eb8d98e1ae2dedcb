// For one launch, each buffer is moved between pages that fault, so that an overrun cannot land in
// a neighbour. fibers.cpp includes this.
#pragma once

#include <signal.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <vector>

namespace emulator {

class GuardedBuffers {
 public:
  // A copy that ends against a guard, or else begins against one, as nearly as its alignment allows.
  // Null if there is no memory for it.
  char* copy_of(char* original, size_t nbytes, bool is_at_end) {
    const size_t page = sysconf(_SC_PAGESIZE), phase = reinterpret_cast<uintptr_t>(original) % 16;
    const size_t used = (phase + nbytes + 15) / 16 * 16, open = (used + page - 1) / page * page;
    const size_t guard = std::max(open, size_t(1) << 20);
    void* const mapping = mmap(nullptr, open + 2 * guard, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (mapping == MAP_FAILED) return nullptr;
    char* const pages = static_cast<char*>(mapping) + guard;
    if (mprotect(pages, open, PROT_READ | PROT_WRITE)) return munmap(mapping, open + 2 * guard), nullptr;
    const Copy copy = {original, pages + (is_at_end ? open - used : 0) + phase, pages, nbytes, open, guard, copies_.size()};
    copy.for_each_spare([&](char& byte, char poison) { byte = poison; });
    copies_.push_back(copy);
    return static_cast<char*>(memcpy(copy.data, original, nbytes));
  }

  // The copy of `original`, among those from number `first` on.
  char* find(const char* original, size_t first) const {
    const auto found = std::find_if(copies_.begin() + first, copies_.end(), [&](const Copy& x) { return x.original == original; });
    return found == copies_.end() ? nullptr : found->data;
  }

  size_t count() const { return copies_.size(); }

  // Copies back what has changed, the last copy first. False if any spare bytes have changed too.
  bool restore() {
    bool is_clean = true;
    for (; !copies_.empty(); copies_.pop_back()) {
      const Copy& copy = copies_.back();
      copy.for_each_spare([&](char& byte, char poison) { is_clean &= byte == poison; });
      if (memcmp(copy.original, copy.data, copy.nbytes)) memcpy(copy.original, copy.data, copy.nbytes);
      munmap(copy.pages - copy.guard, copy.open + 2 * copy.guard);
    }
    return is_clean;
  }

 private:
  struct Copy {
    char *original, *data, *pages;
    size_t nbytes, open, guard, number;

    // The poison is a NaN in every float type. Neighbours differ in it, or copying one buffer's
    // spare bytes to another's would go unseen.
    template <typename Visit>
    void for_each_spare(Visit visit) const {
      const auto at = [&](char* byte) { visit(*byte, (byte - pages) % 2 ? 0xff : 0xfe - number % 13); };
      for (char* byte = pages; byte < data; ++byte) at(byte);
      for (char* byte = data + nbytes; byte < pages + open; ++byte) at(byte);
    }
  };

  std::vector<Copy> copies_;
};

// While it lives, a segmentation fault calls `handler`, which need not return.
class CatchingFaults {
 public:
  explicit CatchingFaults(void (*handler)(int)) {
    struct sigaction action = {};
    action.sa_handler = handler;
    action.sa_flags = SA_NODEFER;
    sigaction(SIGSEGV, &action, &earlier_);
  }
  ~CatchingFaults() { stop(); }
  void stop() const { sigaction(SIGSEGV, &earlier_, nullptr); }

 private:
  struct sigaction earlier_;
};

}  // namespace emulator
