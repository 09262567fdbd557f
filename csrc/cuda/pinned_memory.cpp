#include "cuda/pinned_memory.h"

#include <sys/mman.h>

#include "io/error.h"

namespace offload {

PinnedMemory::PinnedMemory(size_t size, std::shared_ptr<const cuda::Context> context) : memory_(size) {
  // After a fork, copy-on-write could part this process from the pages that the GPU writes to.
  madvise(data(), size, MADV_DONTFORK);
  if (!context) return;
  try {
    context->pin(data(), size);
    pinned_by_ = std::move(context);
  } catch (const IoError& refusal) {
    pinning_error_ = refusal.what();
  }
}

PinnedMemory::~PinnedMemory() {
  if (pinned_by_) pinned_by_->unpin(data());
}

}  // namespace offload
