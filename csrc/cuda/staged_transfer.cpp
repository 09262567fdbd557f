#include "cuda/staged_transfer.h"

#include <cerrno>
#include <cstring>

#include "io/error.h"

namespace offload {
namespace {

// Workers, not streams, do the waiting. The side streams never block, so no transfer holds up another.
class GpuTransfer : public Transfer {
 public:
  GpuTransfer(std::shared_ptr<Stage> stage, std::shared_ptr<Layout> layout, Direction direction,
              cuda::DeviceAddress address, std::shared_ptr<const cuda::Barrier> after)
      : Transfer(std::move(layout), direction),
        stage_(std::move(stage)),
        address_(address),
        earlier_work_(std::move(after)) {}

 protected:
  void wait_for_producer() const { wait_for_earlier_work(); }
  // The allocator may have recycled the destination from a tensor whose kernels are still queued.
  void wait_for_last_user() const { wait_for_earlier_work(); }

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

 private:
  void wait_for_earlier_work() const {
    earlier_work_->wait([this] { return stopped(); });
  }

  const cuda::DeviceAddress address_;
  const std::shared_ptr<const cuda::Barrier> earlier_work_;
};

// Each worker takes one chunk through copy and disk in turn. Several at once make the two overlap.
class StagedTransfer : public GpuTransfer {
 public:
  using GpuTransfer::GpuTransfer;

 private:
  void move(Layout::Chunk& chunk) override { is_write() ? write(chunk) : read(chunk); }

  void write(Layout::Chunk& chunk) {
    wait_for_producer();
    StagingPool::Slot slot(stage_->pool);
    final_step([&] {
      download(chunk, slot.data());
      const size_t length = layout().payload(chunk).length;
      std::memset(slot.data() + length, 0, chunk.length - length);
      iovec whole{slot.data(), chunk.length};
      write_chunk(chunk, slot.data(), &whole, 1);
    });
  }

  // Only the upload waits for the GPU, so the drive works while the compute stream catches up.
  void read(const Layout::Chunk& chunk) {
    StagingPool::Slot slot(stage_->pool);
    step([&] { read_chunk(chunk, slot.data()); });
    if (!stopped()) wait_for_last_user();
    final_step([&] { upload(chunk, slot.data()); });
  }
};

class RamCopy : public GpuTransfer {
 public:
  RamCopy(std::shared_ptr<Stage> stage, std::shared_ptr<Layout> layout, Direction direction,
          cuda::DeviceAddress address, std::shared_ptr<const cuda::Barrier> after, std::byte* ram)
      : GpuTransfer(std::move(stage), std::move(layout), direction, address, after), ram_(ram) {}

 private:
  void move(Layout::Chunk& whole) override {
    is_write() ? wait_for_producer() : wait_for_last_user();
    final_step([&] { is_write() ? download(whole, ram_) : upload(whole, ram_); });
  }

  std::byte* const ram_;
};

}  // namespace

std::shared_ptr<Transfer> make_staged_transfer(std::shared_ptr<Stage> stage, std::shared_ptr<Layout> layout,
                                               Transfer::Direction direction, cuda::DeviceAddress address,
                                               std::shared_ptr<const cuda::Barrier> after) {
  if (layout->lead != 0) throw IoError(EINVAL, "a staged layout has no lead");
  return std::make_shared<StagedTransfer>(std::move(stage), std::move(layout), direction, address, after);
}

std::shared_ptr<Transfer> make_ram_copy(std::shared_ptr<Stage> stage, IoQueue* queue,
                                        Transfer::Direction direction, cuda::DeviceAddress address,
                                        std::byte* ram, size_t nbytes,
                                        std::shared_ptr<const cuda::Barrier> after) {
  const size_t pages = round_up(nbytes, kPage);
  auto one_chunk = std::make_shared<Layout>(std::vector<Extent>{{queue, 0, pages}}, 0, nbytes, false, pages);
  return std::make_shared<RamCopy>(std::move(stage), std::move(one_chunk), direction, address, after, ram);
}

}  // namespace offload
