#pragma once

#include <memory>
#include <mutex>
#include <vector>

#include "mapping.h"

namespace offload {

// The memory that CPU tensors are read into. Faulting fresh pages in costs more than reading them, so a
// buffer that backward has finished with serves the next read.
class ReadBuffers : public std::enable_shared_from_this<ReadBuffers> {
 public:
  // Goes back to the pool when it is destroyed.
  struct Buffer {
    Buffer(std::shared_ptr<ReadBuffers> pool, Mapping memory)
        : pool(std::move(pool)), memory(std::move(memory)) {}
    ~Buffer() { pool->give_back(std::move(memory)); }

    std::shared_ptr<ReadBuffers> pool;
    Mapping memory;
  };

  std::unique_ptr<Buffer> take(size_t size);

  // Unmaps the spares, and every buffer that comes back before the next `take`.
  void release();

 private:
  Mapping closest_spare(size_t size);
  void give_back(Mapping memory);

  std::mutex mutex_;
  std::vector<Mapping> spares_;
  bool recycling_ = false;
};

}  // namespace offload
