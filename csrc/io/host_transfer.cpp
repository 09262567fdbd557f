#include "io/host_transfer.h"

#include <algorithm>
#include <cerrno>
#include <cstring>

#include "io/error.h"
#include "io/io_queue.h"
#include "memory/heap.h"
#include "memory/mapping.h"

namespace offload {
namespace {

class HostWrite : public Transfer {
 public:
  HostWrite(std::shared_ptr<Layout> layout, std::byte* source)
      : Transfer(std::move(layout), Direction::kWrite), source_(source) {}

 private:
  // Partial pages at either end go through zeroed copies, so that no neighbouring heap bytes reach the disk.
  void move(Layout::Chunk& chunk) override {
    const auto payload = layout().payload(chunk);
    std::byte* bytes = source_ + payload.in_storage;
    layout().seal(chunk, bytes);

    const size_t head = payload.in_chunk ? std::min(kPage - payload.in_chunk, payload.length) : 0;
    const size_t interior = round_down(payload.length - head, kPage);
    const size_t tail = payload.length - head - interior;
    alignas(kPage) std::byte edges[2][kPage] = {};
    std::memcpy(edges[0] + payload.in_chunk, bytes, head);
    std::memcpy(edges[1], bytes + head + interior, tail);

    iovec parts[3];
    int count = 0;
    if (head) parts[count++] = {edges[0], kPage};
    if (interior) parts[count++] = {bytes + head, interior};
    if (tail) parts[count++] = {edges[1], kPage};
    chunk.queue->file().write(parts, count, chunk.file_offset);
  }

  void on_success() override { heap::trim_if_grown(layout().nbytes); }

  std::byte* const source_;
};

class HostRead : public Transfer {
 public:
  HostRead(std::shared_ptr<Layout> layout, std::byte* image)
      : Transfer(std::move(layout), Direction::kRead), image_(image) {}

 private:
  void move(Layout::Chunk& chunk) override {
    std::byte* destination = image_ + chunk.position;
    chunk.queue->file().read(destination, chunk.length, chunk.file_offset);
    layout().verify(chunk, destination + layout().payload(chunk).in_chunk);
  }

  void on_success() override { heap::trim_if_grown(layout().nbytes); }

  std::byte* const image_;
};

}  // namespace

std::shared_ptr<Transfer> make_host_write(std::shared_ptr<Layout> layout, std::byte* source) {
  if (reinterpret_cast<uintptr_t>(source) % kPage != layout->lead) {
    throw IoError(EINVAL, "the layout's lead does not match the address");
  }
  return std::make_shared<HostWrite>(std::move(layout), source);
}

std::shared_ptr<Transfer> make_host_read(std::shared_ptr<Layout> layout, std::byte* image) {
  return std::make_shared<HostRead>(std::move(layout), image);
}

}  // namespace offload
