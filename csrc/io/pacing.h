#pragma once

#include <algorithm>
#include <mutex>

#include "io/transfer.h"

namespace offload {

// Spaces capped writes out. Each waits its share of time first, so the cap holds from the first byte.
class Throttle {
 public:
  // Shared by all drives: the cap is on the process.
  static Throttle& of_process();

  // Returns when the write may start. If that is not after `now`, its share has been taken.
  Clock::time_point admit(size_t bytes, double rate, Clock::time_point queued, Clock::time_point now);

 private:
  std::mutex mutex_;
  Clock::time_point last_admitted_;
};

// A drive's recent write speed: bytes over the time during which any write was running.
class SpeedMeter {
 public:
  void begin();
  void end(size_t bytes);

  // 0 until something has been written.
  double bytes_per_second() const;

 private:
  mutable std::mutex mutex_;
  int running_ = 0;
  Clock::time_point counted_until_;
  double bytes_ = 0, seconds_ = 0;
};

}  // namespace offload
