#include "mapping.h"

#include <sys/mman.h>

#include <cerrno>
#include <utility>

#include "error.h"

namespace offload {

Mapping::Mapping(size_t size) : size_(size) {
  void* address = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (address == MAP_FAILED) throw call_failed("mmap", errno);
  madvise(address, size, MADV_HUGEPAGE);
  data_ = static_cast<std::byte*>(address);
}

Mapping::Mapping(Mapping&& other) noexcept : data_(std::exchange(other.data_, nullptr)), size_(other.size_) {}

Mapping& Mapping::operator=(Mapping&& other) noexcept {
  std::swap(data_, other.data_);
  std::swap(size_, other.size_);
  return *this;
}

Mapping::~Mapping() {
  if (data_) munmap(data_, size_);
}

void Mapping::resize(size_t size) {
  if (size == size_) return;
  void* address = mremap(data_, size_, size, MREMAP_MAYMOVE);
  if (address == MAP_FAILED) throw call_failed("mremap", errno);
  data_ = static_cast<std::byte*>(address);
  size_ = size;
}

}  // namespace offload
