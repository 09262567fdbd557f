#include "cuda/pinned_memory.h"

#include <sys/mman.h>

#include "io/error.h"

namespace offload {

PinnedMemory::PinnedMemory(size_t size) : memory_(size) {
  // After a fork, copy-on-write could part this process from the pages that the GPU writes to.
  madvise(data(), size, MADV_DONTFORK);
  // Takes the pages now, so that other ranks see them as used.
  for (size_t offset = 0; offset < size; offset += kPage) data()[offset] = std::byte{0};
}

std::string PinnedMemory::pin(std::shared_ptr<const cuda::Context> context) {
  if (pinned_by_) return {};
  try {
    context->pin(data(), size());
  } catch (const IoError& refusal) {
    return refusal.what();
  }
  pinned_by_ = std::move(context);
  return {};
}

PinnedMemory::~PinnedMemory() {
  if (pinned_by_) pinned_by_->unpin(data());
}

}  // namespace offload
