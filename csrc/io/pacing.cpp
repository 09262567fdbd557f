#include "io/pacing.h"

#include <pthread.h>

namespace offload {
namespace {

// A worker that wakes late may make up this much; a longer pause earns no burst.
constexpr auto kCatchUp = std::chrono::milliseconds(20);

// Older measurements count half each time this much writing has been seen.
constexpr double kMeterMemorySeconds = 2;

}  // namespace

Throttle& Throttle::of_process() {
  // Never destroyed, as workers may outlive static destructors. A forked child may inherit it locked.
  static Throttle* throttle = [] {
    pthread_atfork(nullptr, nullptr, [] { new (throttle) Throttle; });
    return new Throttle;
  }();
  return *throttle;
}

Clock::time_point Throttle::admit(size_t bytes, double rate, Clock::time_point queued,
                                  Clock::time_point now) {
  std::lock_guard lock(mutex_);
  const auto share = std::chrono::duration_cast<Clock::duration>(Seconds(bytes / rate));
  const auto due = std::max(last_admitted_, queued) + share;
  if (due <= now) last_admitted_ = std::max(due, now - kCatchUp);
  return due;
}

void SpeedMeter::begin() {
  std::lock_guard lock(mutex_);
  if (running_++ == 0) counted_until_ = Clock::now();
}

void SpeedMeter::end(size_t bytes) {
  std::lock_guard lock(mutex_);
  const auto now = Clock::now();
  --running_;
  bytes_ += bytes;
  seconds_ += Seconds(now - counted_until_).count();
  counted_until_ = now;
  if (seconds_ > kMeterMemorySeconds) {
    bytes_ /= 2;
    seconds_ /= 2;
  }
}

double SpeedMeter::bytes_per_second() const {
  std::lock_guard lock(mutex_);
  return seconds_ > 0 ? bytes_ / seconds_ : 0;
}

}  // namespace offload
