#include "memory/mapping.h"

#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>
#include <cstdint>

#include "io/error.h"

namespace offload {

Mapping::Mapping(size_t size) : size_(size) {
  void* address = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (address == MAP_FAILED) throw call_failed("mmap", errno);
  madvise(address, size, MADV_HUGEPAGE);
  data_ = static_cast<std::byte*>(address);
}

Mapping::~Mapping() { munmap(data_, size_); }

void discard_pages(std::byte* data, size_t length) {
  const size_t page = getpagesize();  // On ARM it can be larger than kPage.
  const auto address = reinterpret_cast<uintptr_t>(data);
  const uintptr_t begin = round_up(address, page), end = round_down(address + length, page);
  if (begin < end) madvise(data + (begin - address), end - begin, MADV_DONTNEED);
}

}  // namespace offload
