#include "memory.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstring>

namespace standin {
namespace {

// NaN in every floating-point type, so that reading what was never written spoils the result.
constexpr int kPoison = 0xFF;

char* map(size_t size, int protection) {
  void* start = mmap(nullptr, size, protection, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  require(start != MAP_FAILED, CUDA_ERROR_OUT_OF_MEMORY);
  return static_cast<char*>(start);
}

}  // namespace

Memory& Memory::instance() {
  static Memory* const memory = new Memory;  // Never destroyed: torch frees memory during exit.
  return *memory;
}

void* Memory::allocate_device(int device, size_t size) {
  if (size == 0) return nullptr;
  require(size <= available(device), CUDA_ERROR_OUT_OF_MEMORY);
  const Region region{Kind::kDevice, device, map(size, PROT_NONE), size, map(size, PROT_READ | PROT_WRITE)};
  std::memset(region.contents, kPoison, size);
  add(region);
  return region.start;
}

void* Memory::allocate_pinned(int device, size_t size) {
  if (size == 0) return nullptr;
  char* start = map(size, PROT_READ | PROT_WRITE);
  add({Kind::kPinnedByAllocation, device, start, size, start});
  return start;
}

void Memory::free(void* start, Kind kind) {
  if (!start) return;
  drain_all_devices();
  const Region region = remove(start, kind, CUDA_ERROR_INVALID_VALUE);
  munmap(region.start, region.size);
  if (region.contents != region.start) munmap(region.contents, region.size);
}

void Memory::register_host(int device, void* start, size_t size) {
  require(start && size > 0, CUDA_ERROR_INVALID_VALUE);
  require(!registration_fails, CUDA_ERROR_OUT_OF_MEMORY);
  add({Kind::kPinnedByRegistration, device, static_cast<char*>(start), size, static_cast<char*>(start)});
}

void Memory::unregister_host(void* start) {
  remove(start, Kind::kPinnedByRegistration, CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED);
}

std::optional<Region> Memory::find(const void* address) {
  const char* byte = static_cast<const char*>(address);
  std::lock_guard lock(mutex_);
  const auto above = regions_.upper_bound(byte);
  if (above == regions_.begin()) return std::nullopt;
  const Region& region = std::prev(above)->second;
  return byte < region.start + region.size ? std::optional(region) : std::nullopt;
}

char* Memory::contents(const void* address, size_t size) {
  char* byte = static_cast<char*>(const_cast<void*>(address));
  const auto region = find(address);
  if (!region) return byte;
  const size_t offset = byte - region->start;
  require(size <= region->size - offset, CUDA_ERROR_INVALID_VALUE);
  return region->contents + offset;
}

size_t Memory::total(Kind kind, std::optional<int> device) {
  std::lock_guard lock(mutex_);
  size_t bytes = 0;
  for (const auto& [start, region] : regions_) {
    if (region.kind == kind && (!device || region.device == device)) bytes += region.size;
  }
  return bytes;
}

size_t Memory::available(int device) {
  const size_t limit = device_limit;
  return limit - std::min(limit, total(Kind::kDevice, device));
}

void Memory::add(const Region& region) {
  std::lock_guard lock(mutex_);
  const auto above = regions_.lower_bound(region.start + region.size);
  if (above != regions_.begin()) {
    const Region& below = std::prev(above)->second;
    require(below.start + below.size <= region.start, CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED);
  }
  regions_.emplace(region.start, region);
}

Region Memory::remove(void* start, Kind kind, CUresult if_missing) {
  std::lock_guard lock(mutex_);
  const auto entry = regions_.find(static_cast<char*>(start));
  require(entry != regions_.end() && entry->second.kind == kind, if_missing);
  return regions_.extract(entry).mapped();
}

void enqueue_copy(Stream& stream, void* destination, const void* source, size_t size) {
  require_no_assert(stream.device);
  if (size == 0) return;
  require(destination && source, CUDA_ERROR_INVALID_VALUE);
  Memory& memory = Memory::instance();
  char* to = memory.contents(destination, size);
  const char* from = memory.contents(source, size);
  const Completion copied = enqueue(stream, [=] { std::memmove(to, from, size); });
  if (memory.find(destination) && memory.find(source)) return;
  wait_for(copied);
  require_no_assert(stream.device);
}

}  // namespace standin
