#include "cuda/staging_pool.h"

#include "io/layout.h"

namespace offload {

StagingPool::StagingPool(size_t slots, std::shared_ptr<const cuda::Context> context)
    : memory_(slots * kChunkBytes), pinning_error_(memory_.pin(std::move(context))) {
  for (size_t slot = 0; slot < slots; ++slot) free_.push_back(memory_.data() + slot * kChunkBytes);
}

StagingPool::Slot::Slot(StagingPool& pool) : pool_(pool) {
  std::unique_lock lock(pool.mutex_);
  pool.slot_freed_.wait(lock, [&] { return !pool.free_.empty(); });
  data_ = pool.free_.back();
  pool.free_.pop_back();
}

StagingPool::Slot::~Slot() {
  std::lock_guard lock(pool_.mutex_);
  pool_.free_.push_back(data_);
  pool_.slot_freed_.notify_one();
}

}  // namespace offload
