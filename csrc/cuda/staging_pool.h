#pragma once

#include <condition_variable>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "cuda/pinned_memory.h"

namespace offload {

// Fixed, page-aligned slots of one chunk each, between a GPU and the disk.
class StagingPool {
 public:
  // Waits for a free slot, and holds it for its own lifetime.
  class Slot {
   public:
    explicit Slot(StagingPool& pool);
    Slot(const Slot&) = delete;
    ~Slot();

    std::byte* data() const { return data_; }

   private:
    StagingPool& pool_;
    std::byte* data_;
  };

  StagingPool(size_t slots, std::shared_ptr<const cuda::Context> context);

  const std::string& pinning_error() const { return pinning_error_; }

 private:
  PinnedMemory memory_;
  const std::string pinning_error_;
  std::mutex mutex_;
  std::condition_variable slot_freed_;
  std::vector<std::byte*> free_;
};

}  // namespace offload
