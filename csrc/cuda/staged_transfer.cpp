#include "cuda/staged_transfer.h"

#include <cerrno>
#include <cstring>
#include <deque>

#include "io/error.h"
#include "io/io_queue.h"

namespace offload {
namespace {

// Workers, not streams, do the waiting. Each takes one chunk through copy and disk in turn, and several at
// once make the two overlap. The side streams never block, so no transfer holds up another.
class StagedTransfer : public Transfer {
 public:
  StagedTransfer(std::shared_ptr<Stage> stage, std::shared_ptr<Layout> layout, Direction direction,
                 cuda::DeviceAddress address, const std::vector<cuda::Stream>& after, std::byte* ram)
      : Transfer(std::move(layout), direction), stage_(std::move(stage)), address_(address), ram_(ram) {
    for (cuda::Stream stream : after) ready_.emplace_back(stage_->context).record(stream);
  }

 private:
  // For a write, the producer has finished. For a read, so have the last users of the recycled memory.
  void await_ready() override {
    for (const auto& event : ready_) event.wait();
  }

  void move(Layout::Chunk& chunk) override {
    const bool writing = direction() == Direction::kWrite;
    if (ram_) {
      std::byte* place = ram_ + chunk.file_offset;
      return writing ? download(chunk, place) : upload(chunk, place);
    }
    StagingPool::Slot slot(stage_->pool);
    writing ? write(chunk, slot.data()) : read(chunk, slot.data());
  }

  void write(Layout::Chunk& chunk, std::byte* slot) {
    download(chunk, slot);
    const size_t length = layout().payload(chunk).length;
    std::memset(slot + length, 0, chunk.length - length);
    layout().seal(chunk, slot);
    iovec whole{slot, chunk.length};
    chunk.queue->file().write(&whole, 1, chunk.file_offset);
  }

  void read(const Layout::Chunk& chunk, std::byte* slot) {
    chunk.queue->file().read(slot, chunk.length, chunk.file_offset);
    layout().verify(chunk, slot);
    upload(chunk, slot);
  }

  void download(const Layout::Chunk& chunk, std::byte* host) {
    cuda::Event downloaded(stage_->context);
    const size_t length = layout().payload(chunk).length;
    stage_->context->enqueue_download(host, address_ + chunk.position, length, stage_->download_stream);
    downloaded.record(stage_->download_stream);
    downloaded.wait();  // before the slot goes to disk, and before the source may be freed
  }

  void upload(const Layout::Chunk& chunk, const std::byte* host) {
    cuda::Event uploaded(stage_->context);
    const size_t length = layout().payload(chunk).length;
    stage_->context->enqueue_upload(address_ + chunk.position, host, length, stage_->upload_stream);
    uploaded.record(stage_->upload_stream);
    uploaded.wait();  // before the slot is refilled, and before backward may use the destination
  }

  const std::shared_ptr<Stage> stage_;
  const cuda::DeviceAddress address_;
  std::byte* const ram_;
  std::deque<cuda::Event> ready_;
};

}  // namespace

std::shared_ptr<Transfer> make_staged_transfer(std::shared_ptr<Stage> stage, std::shared_ptr<Layout> layout,
                                               Transfer::Direction direction, cuda::DeviceAddress address,
                                               const std::vector<cuda::Stream>& after, std::byte* ram) {
  if (layout->lead != 0) throw IoError(EINVAL, "a staged layout has no lead");
  return std::make_shared<StagedTransfer>(std::move(stage), std::move(layout), direction, address, after,
                                          ram);
}

}  // namespace offload
