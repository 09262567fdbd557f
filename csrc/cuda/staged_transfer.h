#pragma once

#include "cuda/barrier.h"
#include "cuda/staging_pool.h"
#include "io/transfer.h"

namespace offload {

// One GPU's way to the disk: slots, and a side stream for each direction.
struct Stage {
  Stage(int device_index, size_t slots, cuda::Stream download_stream, cuda::Stream upload_stream)
      : context(std::make_shared<cuda::Context>(device_index)),
        pool(slots, context),
        download_stream(download_stream),
        upload_stream(upload_stream) {}

  std::shared_ptr<const cuda::Context> context;
  StagingPool pool;
  cuda::Stream download_stream, upload_stream;
};

// These transfers touch device memory only once `after` has passed, and are done only when their copies
// are: no stream need wait for them.

// Between device memory and the disk, through the stage's slots.
std::shared_ptr<Transfer> make_staged_transfer(std::shared_ptr<Stage> stage, std::shared_ptr<Layout> layout,
                                               Transfer::Direction direction, cuda::DeviceAddress address,
                                               std::shared_ptr<const cuda::Barrier> after);

// Between device memory and pinned RAM, in one copy, on a worker of `queue`. A write is a download.
std::shared_ptr<Transfer> make_ram_copy(std::shared_ptr<Stage> stage, IoQueue* queue,
                                        Transfer::Direction direction, cuda::DeviceAddress address,
                                        std::byte* ram, size_t nbytes,
                                        std::shared_ptr<const cuda::Barrier> after);

}  // namespace offload
