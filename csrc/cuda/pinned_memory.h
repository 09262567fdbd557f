#pragma once

#include <memory>
#include <string>

#include "cuda/driver.h"
#include "memory/mapping.h"

namespace offload {

// Page-aligned, resident host memory of exactly the size asked for. Until it is pinned, copies are slower.
class PinnedMemory {
 public:
  explicit PinnedMemory(size_t size);
  ~PinnedMemory();

  // Pins it for all GPUs. Returns why the driver refused, or nothing.
  std::string pin(std::shared_ptr<const cuda::Context> context);

  std::byte* data() const { return memory_.data(); }
  size_t size() const { return memory_.size(); }

 private:
  Mapping memory_;
  std::shared_ptr<const cuda::Context> pinned_by_;
};

}  // namespace offload
