#pragma once

#include <memory>
#include <string>

#include "cuda/driver.h"
#include "memory/mapping.h"

namespace offload {

// Page-aligned host memory of exactly the size asked for, pinned through `context` if there is one.
// Unpinned memory works too, more slowly.
class PinnedMemory {
 public:
  PinnedMemory(size_t size, std::shared_ptr<const cuda::Context> context);
  ~PinnedMemory();

  std::byte* data() const { return memory_.data(); }
  size_t size() const { return memory_.size(); }

  // Why the driver refused to pin, or empty.
  const std::string& pinning_error() const { return pinning_error_; }

 private:
  Mapping memory_;
  std::shared_ptr<const cuda::Context> pinned_by_;
  std::string pinning_error_;
};

}  // namespace offload
