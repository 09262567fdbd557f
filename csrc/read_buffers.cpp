#include "read_buffers.h"

#include <algorithm>

namespace offload {
namespace {

constexpr size_t kMaxSpares = 8;

}  // namespace

std::unique_ptr<ReadBuffers::Buffer> ReadBuffers::take(size_t size) {
  Mapping memory = closest_spare(size);
  memory.resize(size);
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
  Mapping memory = std::move(*closest);
  spares_.erase(closest);
  return memory;
}

void ReadBuffers::give_back(Mapping memory) {
  std::lock_guard lock(mutex_);
  if (recycling_ && spares_.size() < kMaxSpares) spares_.push_back(std::move(memory));
}

}  // namespace offload
