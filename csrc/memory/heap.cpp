#include "memory/heap.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <malloc.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <cstring>

namespace offload::heap {
namespace {

// Every page that is handed back must be faulted in again, which is the main cost of offloading on a CPU.
// So freed blocks may fill memory that the process has needed before, up to kMostBelowPeak, and kSlack more.
constexpr size_t kMostBelowPeak = 128 << 20;
constexpr size_t kSlack = 56 << 20;
constexpr size_t kBytesBetweenLooks = 2 << 20;
// For when the resident size can't be read.
constexpr size_t kBytesBetweenBlindTrims = 192 << 20;

// Resident sizes just after a trim, when all of it is in use. A lost update costs a trim at most.
std::atomic<size_t> needed_now{0}, needed_at_most{0};

}  // namespace

size_t resident_bytes() {
  const int descriptor = open("/proc/self/statm", O_RDONLY | O_CLOEXEC);
  if (descriptor < 0) return 0;
  char text[128] = {};
  size_t pages = 0;
  if (read(descriptor, text, sizeof text - 1) > 0) std::sscanf(text, "%*u %zu", &pages);
  close(descriptor);
  return pages * getpagesize();
}

size_t allocated_bytes() {
  // glibc's `struct mallinfo2`. It is looked up at run time, as it exists only from version 2.33.
  struct Totals {
    size_t arena, ordblks, smblks, hblks, hblkhd, usmblks, fsmblks, uordblks, fordblks, keepcost;
  };
  static const auto totals_of_heap = reinterpret_cast<Totals (*)()>(dlsym(RTLD_DEFAULT, "mallinfo2"));
  if (!totals_of_heap || !hoards_freed_memory()) return resident_bytes();
  const Totals totals = totals_of_heap();
  return totals.uordblks + totals.hblkhd;
}

bool hoards_freed_memory() {
  static const bool is_glibc = [] {
    Dl_info provider;
    return dladdr(dlsym(RTLD_DEFAULT, "posix_memalign"), &provider) &&
           std::strstr(provider.dli_fname, "/libc.so");
  }();
  return is_glibc;
}

void trim() {
  if (!hoards_freed_memory()) return;
  malloc_trim(0);
  needed_now = resident_bytes();
  needed_at_most = std::max(needed_at_most.load(), needed_now.load());
}

void trim_if_grown(size_t bytes_moved) {
  static std::atomic<size_t> total{0};
  if (!hoards_freed_memory()) return;
  const size_t before = total.fetch_add(bytes_moved);
  const auto passed = [&](size_t interval) { return before / interval != (before + bytes_moved) / interval; };
  if (!passed(kBytesBetweenLooks)) return;

  const size_t resident = resident_bytes();
  if (resident < needed_now) needed_now = resident;
  const size_t allowed = std::min(needed_at_most.load(), needed_now + kMostBelowPeak) + kSlack;
  if (resident ? resident > allowed : passed(kBytesBetweenBlindTrims)) trim();
}

}  // namespace offload::heap
