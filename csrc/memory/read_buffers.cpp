#include "memory/read_buffers.h"

#include <algorithm>
#include <iterator>

namespace offload {
namespace {

// Room for the prefetch window and the tensors in use. Pages that no read has touched take no memory.
constexpr size_t kSlabBytes = 64 << 20;
// As with malloc, a buffer this large is mapped by itself and unmapped at once: idle, it would raise the peak
// too much. In a larger slab, its last page would also fault in a whole huge page.
constexpr size_t kLargestRecycled = 32 << 20;

}  // namespace

std::unique_ptr<ReadBuffers::Buffer> ReadBuffers::take(size_t size) {
  size = round_up(std::max<size_t>(size, 1), kPage);
  std::lock_guard lock(mutex_);
  recycling_ = true;
  const bool is_recycled = size < kLargestRecycled;
  if (is_recycled) {
    for (auto& slab : slabs_) {
      if (std::byte* data = slab.cut(size))
        return std::make_unique<Buffer>(shared_from_this(), slab, data, size);
    }
  }
  Slab& slab = slabs_.emplace_back(is_recycled ? kSlabBytes : size);
  return std::make_unique<Buffer>(shared_from_this(), slab, slab.cut(size), size);
}

void ReadBuffers::release() {
  std::lock_guard lock(mutex_);
  if (!recycling_) return;
  recycling_ = false;
  unmap_unused_slabs();
  for (const auto& slab : slabs_) {
    for (const auto& [data, size] : slab.free) discard_pages(data, size);
  }
}

void ReadBuffers::give_back(const Buffer& buffer) {
  std::lock_guard lock(mutex_);
  if (buffer.size >= kLargestRecycled) {
    slabs_.remove_if([&buffer](const Slab& slab) { return &slab == &buffer.slab; });
    return;
  }
  buffer.slab.put_back(buffer.data, buffer.size);
  if (recycling_) return;
  discard_pages(buffer.data, buffer.size);
  unmap_unused_slabs();
}

void ReadBuffers::unmap_unused_slabs() {
  slabs_.remove_if([](const Slab& slab) { return slab.is_unused(); });
}

// The lowest range that fits, so that as few pages as possible are ever touched.
std::byte* ReadBuffers::Slab::cut(size_t size) {
  const auto range =
      std::find_if(free.begin(), free.end(), [size](auto& range) { return range.second >= size; });
  if (range == free.end()) return nullptr;
  const auto [data, length] = *range;
  if (length > size) free.emplace(data + size, length - size);
  free.erase(range);
  return data;
}

void ReadBuffers::Slab::put_back(std::byte* data, size_t size) {
  const auto join_next = [this](auto range) {
    const auto next = std::next(range);
    if (next == free.end() || range->first + range->second != next->first) return;
    range->second += next->second;
    free.erase(next);
  };
  const auto range = free.emplace(data, size).first;
  join_next(range);
  if (range != free.begin()) join_next(std::prev(range));
}

}  // namespace offload
