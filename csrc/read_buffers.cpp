#include "read_buffers.h"

#include <algorithm>

namespace offload {
namespace {

constexpr size_t kMaxSpares = 16;
// Resizing a spare faults pages in too, so this much may wait for a read of its own size.
constexpr size_t kPatientBytes = 16 << 20;

bool fits(const Mapping& memory, size_t size) {
  return size <= memory.size() && memory.size() <= size + size / 8;
}

}  // namespace

std::unique_ptr<ReadBuffers::Buffer> ReadBuffers::take(size_t size) {
  Mapping memory = closest_spare(size);
  if (!fits(memory, size)) memory.resize(size);
  return std::make_unique<Buffer>(shared_from_this(), std::move(memory));
}

void ReadBuffers::release() {
  std::lock_guard lock(mutex_);
  recycling_ = false;
  spares_.clear();
}

Mapping ReadBuffers::closest_spare(size_t size) {
  std::lock_guard lock(mutex_);
  recycling_ = true;
  if (spares_.empty()) return Mapping(size);
  const auto distance = [size](const Mapping& spare) {
    return std::max(spare.size(), size) - std::min(spare.size(), size);
  };
  const auto closest =
      std::min_element(spares_.begin(), spares_.end(),
                       [&](const Mapping& a, const Mapping& b) { return distance(a) < distance(b); });
  size_t spare_bytes = 0;
  for (const auto& spare : spares_) spare_bytes += spare.size();
  if (!fits(*closest, size) && spare_bytes <= kPatientBytes && spares_.size() < kMaxSpares)
    return Mapping(size);
  Mapping memory = std::move(*closest);
  spares_.erase(closest);
  return memory;
}

void ReadBuffers::give_back(Mapping memory) {
  std::lock_guard lock(mutex_);
  if (recycling_ && spares_.size() < kMaxSpares) spares_.push_back(std::move(memory));
}

}  // namespace offload
