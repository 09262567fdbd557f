#include "memory/heap.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <malloc.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <cstdlib>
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

template <class Function>
Function* find(const char* name) {
  return reinterpret_cast<Function*>(dlsym(RTLD_DEFAULT, name));
}

// Without its cache of small blocks, glibc joins a freed block to its padding, and so can reuse it.
bool reuses_freed_blocks() {
  static const bool has_no_cache = [] {
    const char* tunables = std::getenv("GLIBC_TUNABLES");
    return tunables && std::strstr(tunables, "glibc.malloc.tcache_count=0");
  }();
  return has_no_cache || !hoards_freed_memory();
}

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
  static const auto totals_of_heap = find<Totals()>("mallinfo2");
  static const auto ask_tcmalloc = find<int(const char*, size_t*)>("MallocExtension_GetNumericProperty");
  if (size_t bytes = 0; ask_tcmalloc && ask_tcmalloc("generic.current_allocated_bytes", &bytes)) return bytes;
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
  static const auto trim_tcmalloc = find<void()>("MallocExtension_ReleaseFreeMemory");
  if (trim_tcmalloc) trim_tcmalloc();
  if (!hoards_freed_memory()) return;
  malloc_trim(0);
  needed_now = resident_bytes();
  needed_at_most = std::max(needed_at_most.load(), needed_now.load());
}

void trim_if_grown(size_t bytes_moved) {
  static std::atomic<size_t> total{0};
  if (reuses_freed_blocks()) return;
  const size_t before = total.fetch_add(bytes_moved);
  const auto passed = [&](size_t interval) { return before / interval != (before + bytes_moved) / interval; };
  if (!passed(kBytesBetweenLooks)) return;

  const size_t resident = resident_bytes();
  if (resident < needed_now) needed_now = resident;
  const size_t allowed = std::min(needed_at_most.load(), needed_now + kMostBelowPeak) + kSlack;
  if (resident ? resident > allowed : passed(kBytesBetweenBlindTrims)) trim();
}

}  // namespace offload::heap
