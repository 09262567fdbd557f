// Device memory and pinned host memory.
//
// The host can't touch a device address: it points into an inaccessible mapping. The bytes live in a
// second mapping, the shadow, which only copies and simulated kernels use.
#pragma once

#include <atomic>
#include <cstddef>
#include <map>
#include <mutex>
#include <optional>

#include "context.h"

namespace standin {

constexpr size_t kDeviceCapacity = size_t{8} << 30;

enum class Kind { kDevice, kPinnedByAllocation, kPinnedByRegistration };

struct Region {
  Kind kind;
  int device;
  char* start;
  size_t size;
  char* contents;  // The shadow of device memory; otherwise `start`.
};

class Memory {
 public:
  static Memory& instance();

  void* allocate_device(int device, size_t size);
  void* allocate_pinned(int device, size_t size);
  void free(void* start, Kind kind);

  void register_host(int device, void* start, size_t size);
  void unregister_host(void* start);

  std::optional<Region> find(const void* address);
  // Where the bytes at `address` really are. They must not run past the end of their region.
  char* contents(const void* address, size_t size);

  size_t total(Kind kind, std::optional<int> device = std::nullopt);
  size_t available(int device);

  std::atomic<size_t> device_limit{kDeviceCapacity};
  std::atomic<bool> registration_fails{false};

 private:
  void add(const Region& region);
  Region remove(void* start, Kind kind, CUresult if_missing);

  std::mutex mutex_;
  std::map<const char*, Region> regions_;
};

// Returns at once if both ends are device or pinned memory, and otherwise when the copy is done.
void enqueue_copy(Stream& stream, void* destination, const void* source, size_t size);

}  // namespace standin
