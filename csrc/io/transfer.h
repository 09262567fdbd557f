#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <exception>
#include <memory>
#include <mutex>

#include "io/layout.h"

namespace offload {

using Clock = std::chrono::steady_clock;
using Seconds = std::chrono::duration<double>;

// One storage on its way to or from disk. Workers move its chunks side by side; subclasses say how.
class Transfer : public std::enable_shared_from_this<Transfer> {
 public:
  enum class Direction { kWrite, kRead };

  Transfer(std::shared_ptr<Layout> layout, Direction direction);
  virtual ~Transfer() = default;

  // Queues every chunk. `max_rate` caps writes in bytes a second; 0 is no cap.
  void start(double max_rate);

  // Lets a read overtake all other queued work.
  void hurry();

  // Skips the chunks that have not begun. Returns false if it is too late: the transfer has succeeded.
  bool cancel();

  // Once true, no worker touches the storage or the extents again.
  bool done() const;
  bool wait(Seconds timeout) const;

  // Throws unless the transfer has succeeded: the first error of any chunk, or ECANCELED.
  void check() const;

  // When the first chunk began and the last one ended.
  std::pair<Clock::time_point, Clock::time_point> span() const;

  // For workers.
  bool stopped() const { return stopped_; }
  void run(size_t chunk_index);

 protected:
  // Blocks until the storage may be touched. Cancelling does not wait for this.
  virtual void await_ready() {}
  virtual void move(Layout::Chunk& chunk) = 0;
  // Runs once, after the last chunk of a transfer that neither failed nor was cancelled.
  virtual void on_success() {}

  const Layout& layout() const { return *layout_; }
  Direction direction() const { return direction_; }

 private:
  bool begin_chunk();
  void end_chunk();
  void fail(std::exception_ptr error);
  bool is_done() const { return running_ == 0 && (stopped_ || remaining_ == 0); }

  const std::shared_ptr<Layout> layout_;
  const Direction direction_;

  mutable std::mutex mutex_;
  mutable std::condition_variable finished_;
  size_t remaining_;
  size_t running_ = 0;
  std::atomic<bool> stopped_{false};
  bool succeeded_ = false;
  std::exception_ptr error_;
  Clock::time_point began_, ended_;
};

}  // namespace offload
