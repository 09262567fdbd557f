#include "cuda/barrier.h"

#include <algorithm>
#include <cerrno>
#include <future>
#include <map>
#include <mutex>
#include <thread>
#include <utility>

#include "io/error.h"

namespace offload::cuda {
namespace {

// The driver has no wait with a time limit, so a worker polls. Mostly the first look is the last.
constexpr std::chrono::microseconds kShortestPoll{50}, kLongestPoll{1000};

// What the barriers of one device share. It is never destroyed, since threads may outlive main().
class SharedDevice {
 public:
  static SharedDevice& of(int index) {
    static std::mutex& mutex = *new std::mutex;
    static auto& devices = *new std::map<int, SharedDevice>;
    std::lock_guard lock(mutex);
    return devices.try_emplace(index, index).first->second;
  }

  explicit SharedDevice(int index) : context(std::make_shared<Context>(index)) {}

  // Becomes ready after a synchronisation that begins no earlier than now. One thread makes them all, and
  // starts each as soon as it can, since a later start would take in later work too.
  std::shared_future<void> synchronize_in_background() {
    std::lock_guard lock(mutex_);
    if (!has_thread_) {
      std::thread(&SharedDevice::synchronize_while_asked, this).detach();
      has_thread_ = true;
    }
    if (!request_) answer_ = request_.emplace().get_future();
    return answer_;
  }

  std::shared_ptr<const DeviceMarker> overdue() {
    std::lock_guard lock(mutex_);
    return overdue_;
  }

  void set_overdue(std::shared_ptr<const DeviceMarker> marker) {
    std::lock_guard lock(mutex_);
    overdue_ = std::move(marker);
  }

  const std::shared_ptr<const Context> context;

 private:
  void synchronize_while_asked() {
    while (auto request = take_request()) {
      try {
        context->synchronize();
        request->set_value();
      } catch (...) {
        request->set_exception(std::current_exception());
      }
    }
  }

  std::optional<std::promise<void>> take_request() {
    std::lock_guard lock(mutex_);
    has_thread_ = request_.has_value();
    return std::exchange(request_, std::nullopt);
  }

  std::mutex mutex_;
  bool has_thread_ = false;
  std::optional<std::promise<void>> request_;
  std::shared_future<void> answer_;
  std::shared_ptr<const DeviceMarker> overdue_;
};

}  // namespace

// A point in all of a device's streams at once.
class DeviceMarker {
 public:
  explicit DeviceMarker(SharedDevice& device) : event_(device.context) {
    if (!event_.record_all_streams()) synchronized_ = device.synchronize_in_background();
  }

  bool is_reached() const {
    if (!synchronized_.valid()) return event_.is_reached();
    if (synchronized_.wait_for(std::chrono::seconds(0)) != std::future_status::ready) return false;
    synchronized_.get();  // Throws if it failed.
    return true;
  }

 private:
  Event event_;
  std::shared_future<void> synchronized_;  // In place of the event, on a driver that can't record it.
};

Barrier::Barrier(int device_index, const std::vector<Stream>& streams, std::optional<Seconds> patience)
    : device_index_(device_index), patience_(patience) {
  SharedDevice& device = SharedDevice::of(device_index);
  for (Stream stream : streams) events_.emplace_back(device.context).record(stream);
  if (patience) all_streams_ = std::make_shared<DeviceMarker>(device);
}

void Barrier::wait(const std::function<bool()>& is_abandoned) const {
  for (const auto& event : events_) event.wait();
  if (all_streams_) wait_for_other_streams(is_abandoned);
}

void Barrier::wait_for_other_streams(const std::function<bool()>& is_abandoned) const {
  SharedDevice& device = SharedDevice::of(device_index_);
  const auto deadline = std::chrono::steady_clock::now() + *patience_;
  auto pause = kShortestPoll;
  while (!all_streams_->is_reached() && !is_abandoned()) {
    // While a stream is known to be stuck, the transfers behind it don't each wait their full time.
    const auto overdue = device.overdue();
    const bool is_stuck = overdue && !overdue->is_reached();
    if (is_stuck || std::chrono::steady_clock::now() > deadline) {
      if (!is_stuck) device.set_overdue(all_streams_);
      throw IoError(ETIMEDOUT,
                    "another CUDA stream, which might still write to them, does not finish its work. Is a "
                    "receive or a collective pending during the whole forward pass? Start it later");
    }
    std::this_thread::sleep_for(pause);
    pause = std::min(2 * pause, kLongestPoll);
  }
}

}  // namespace offload::cuda
