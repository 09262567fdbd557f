#pragma once

#include <chrono>
#include <deque>
#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "cuda/driver.h"

namespace offload::cuda {

class DeviceMarker;

// Work that is queued on a GPU at the moment when this is made, and that a transfer must follow.
class Barrier {
 public:
  using Seconds = std::chrono::duration<double>;

  // The work on `streams`. With `patience`, also that on every other stream of the device, which may take
  // that much longer. It has a limit because such work can itself be waiting for the program, as a receive
  // does whose sender needs our result first.
  Barrier(int device_index, const std::vector<Stream>& streams, std::optional<Seconds> patience);

  // Sleeps until the work has finished, or is no longer wanted. Throws IoError when patience runs out.
  void wait(const std::function<bool()>& is_abandoned) const;

 private:
  void wait_for_other_streams(const std::function<bool()>& is_abandoned) const;

  const int device_index_;
  const std::optional<Seconds> patience_;
  std::deque<Event> events_;
  std::shared_ptr<const DeviceMarker> all_streams_;
};

}  // namespace offload::cuda
