#include "heap.h"

#include <dlfcn.h>
#include <malloc.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <cstdint>
#include <cstdlib>
#include <cstring>

#include "mapping.h"

namespace offload::heap {
namespace {

size_t kTrimInterval = getenv("TRIM") ? size_t(atoi(getenv("TRIM"))) << 20 : 192 << 20;

}  // namespace

bool hoards_freed_memory() {
  static const bool is_glibc = [] {
    Dl_info provider;
    return dladdr(dlsym(RTLD_DEFAULT, "posix_memalign"), &provider) &&
           std::strstr(provider.dli_fname, "/libc.so");
  }();
  return is_glibc;
}

void discard(std::byte* data, size_t length) {
  if (!hoards_freed_memory()) return;
  const size_t page = getpagesize();
  const auto address = reinterpret_cast<uintptr_t>(data);
  const uintptr_t begin = round_up(address, page), end = round_down(address + length, page);
  if (begin < end) madvise(data + (begin - address), end - begin, MADV_DONTNEED);
}

void trim_after(size_t bytes_moved) {
  static std::atomic<size_t> total{0};
  if (!hoards_freed_memory()) return;
  const size_t before = total.fetch_add(bytes_moved);
  if (before / kTrimInterval != (before + bytes_moved) / kTrimInterval) malloc_trim(0);
}

}  // namespace offload::heap
