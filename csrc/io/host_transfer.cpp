#include "io/host_transfer.h"

#include <algorithm>
#include <cerrno>
#include <cstring>

#include "io/error.h"
#include "memory/heap.h"
#include "memory/mapping.h"

namespace offload {
namespace {

class HostWrite : public Transfer {
 public:
  HostWrite(std::shared_ptr<Layout> layout, std::byte* source)
      : Transfer(std::move(layout), Direction::kWrite), source_(source) {}

 private:
  void move(Layout::Chunk& chunk) override {
    final_step([&] { write(chunk); });
  }

  // Partial pages at either end go through zeroed copies, so that no neighbouring heap bytes reach the disk.
  void write(Layout::Chunk& chunk) {
    const auto payload = layout().payload(chunk);
    std::byte* bytes = source_ + payload.in_storage;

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
    write_chunk(chunk, bytes, parts, count);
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
    final_step([&] { read_chunk(chunk, image_ + chunk.position); });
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
