#pragma once

#include <vector>

#include "cuda/driver.h"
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

// Moves device memory through the stage's slots. It touches that memory only after all the work that is now
// queued on the streams in `after`, and is done only when its copies are: no stream need wait for it.
// With `ram`, the layout's extents are offsets into that pinned memory, and the disk has no part.
std::shared_ptr<Transfer> make_staged_transfer(std::shared_ptr<Stage> stage, std::shared_ptr<Layout> layout,
                                               Transfer::Direction direction, cuda::DeviceAddress address,
                                               const std::vector<cuda::Stream>& after,
                                               std::byte* ram = nullptr);

}  // namespace offload
