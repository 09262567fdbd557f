#include "staging_pool.h"

#include <sys/mman.h>

#include "error.h"
#include "layout.h"

namespace offload {

StagingPool::StagingPool(size_t slots, std::shared_ptr<const cuda::Context> context)
    : memory_(slots * kChunkBytes) {
  // After a fork, copy-on-write could part this process from the pages that the GPU writes to.
  madvise(memory_.data(), memory_.size(), MADV_DONTFORK);
  for (size_t slot = 0; slot < slots; ++slot) free_.push_back(memory_.data() + slot * kChunkBytes);
  if (!context) return;
  try {
    context->pin(memory_.data(), memory_.size());
    pinned_by_ = std::move(context);
  } catch (const IoError& refusal) {
    pinning_error_ = refusal.what();
  }
}

StagingPool::~StagingPool() {
  if (pinned_by_) pinned_by_->unpin(memory_.data());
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
