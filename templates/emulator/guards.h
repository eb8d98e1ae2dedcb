// For one launch, each buffer is moved between pages that fault, so that an overrun cannot land in
// a neighbour. fibers.cpp includes this.
#pragma once

#include <signal.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <map>
#include <vector>

namespace emulator {

class GuardedBuffers {
 public:
  // A copy that ends against a guard, or else begins against one, as nearly as its alignment allows.
  // Null if there is no memory for it.
  char* copy_of(char* original, size_t nbytes, bool is_at_end) {
    const size_t page = sysconf(_SC_PAGESIZE), phase = reinterpret_cast<uintptr_t>(original) % 16;
    const size_t used = (phase + nbytes + 15) / 16 * 16, open = (used + page - 1) / page * page;
    char* const pages = between_guards(open);
    if (!pages) return nullptr;
    const Copy copy = {original, pages + (is_at_end ? open - used : 0) + phase, pages, nbytes, open, copies_.size()};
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
      if (copy.open <= largest_kept && spare_.size() < most_kept) spare_.emplace(copy.open, copy.pages);
      else unmap(copy.pages, copy.open);
    }
    return is_clean;
  }

  ~GuardedBuffers() {
    for (const auto& [open, pages] : spare_) unmap(pages, open);
  }

 private:
  // Mapping pages takes longer than a small kernel, so some are kept for the next launch.
  static constexpr size_t largest_kept = 256 << 10, most_kept = 64;

  static size_t guard_bytes(size_t open) { return std::max(open, size_t(1) << 20); }
  static void unmap(char* pages, size_t open) { munmap(pages - guard_bytes(open), open + 2 * guard_bytes(open)); }

  char* between_guards(size_t open) {
    if (const auto kept = spare_.extract(open)) return kept.mapped();
    void* const mapping = mmap(nullptr, open + 2 * guard_bytes(open), PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (mapping == MAP_FAILED) return nullptr;
    char* const pages = static_cast<char*>(mapping) + guard_bytes(open);
    if (mprotect(pages, open, PROT_READ | PROT_WRITE)) return unmap(pages, open), nullptr;
    return pages;
  }

  struct Copy {
    char *original, *data, *pages;
    size_t nbytes, open, number;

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
  std::multimap<size_t, char*> spare_;  // pages, by their size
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
