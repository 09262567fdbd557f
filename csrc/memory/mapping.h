#pragma once

#include <cstddef>

namespace offload {

// What O_DIRECT asks of addresses, offsets and lengths.
constexpr size_t kPage = 4096;

constexpr size_t round_down(size_t value, size_t unit) { return value / unit * unit; }
constexpr size_t round_up(size_t value, size_t unit) { return round_down(value + unit - 1, unit); }

// Page-aligned anonymous memory, outside the heap, on huge pages where the kernel offers them.
class Mapping {
 public:
  explicit Mapping(size_t size);
  Mapping(const Mapping&) = delete;
  ~Mapping();

  std::byte* data() const { return data_; }
  size_t size() const { return size_; }

 private:
  std::byte* data_;
  const size_t size_;
};

// Hands back the whole pages inside a range of a mapping. Their contents are lost.
void discard_pages(std::byte* data, size_t length);

}  // namespace offload
