#pragma once

#include <condition_variable>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "cuda_driver.h"
#include "mapping.h"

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

  // Pins the slots through `context`, if there is one. Unpinned slots work too, more slowly.
  StagingPool(size_t slots, std::shared_ptr<const cuda::Context> context);
  ~StagingPool();

  // Why the driver refused to pin, or empty.
  const std::string& pinning_error() const { return pinning_error_; }

 private:
  Mapping memory_;
  std::shared_ptr<const cuda::Context> pinned_by_;
  std::string pinning_error_;

  std::mutex mutex_;
  std::condition_variable slot_freed_;
  std::vector<std::byte*> free_;
};

}  // namespace offload
