// One storage on its way to or from disk, and the state that workers and callers share about it.
#pragma once

#include <sys/uio.h>

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <exception>
#include <functional>
#include <memory>
#include <mutex>

#include "io/layout.h"

namespace offload {

using Clock = std::chrono::steady_clock;
using Seconds = std::chrono::duration<double>;

// Workers move its chunks in parallel. Subclasses say how.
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

  // Bytes that a write left out, because the disk had them already.
  size_t skipped_bytes() const { return skipped_bytes_; }

  // For workers.
  bool stopped() const { return stopped_; }
  void run(size_t chunk_index);

 protected:
  // It may touch the storage and the extents only inside a step. Cancelling waits for running steps and for
  // nothing else, so waits for the GPU belong between steps.
  virtual void move(Layout::Chunk& chunk) = 0;
  // Runs once, after the last chunk of a transfer that neither failed nor was cancelled.
  virtual void on_success() {}

  // Both do nothing once the transfer has stopped. Each chunk ends with one `final_step`.
  void step(const std::function<void()>& work) { run_step(work, /*finishes_chunk=*/false); }
  void final_step(const std::function<void()>& work) { run_step(work, /*finishes_chunk=*/true); }

  // Writes `parts`, the chunk's `payload` with its padding, unless the disk has those very bytes.
  void write_chunk(Layout::Chunk& chunk, const std::byte* payload, iovec* parts, int count);
  // Counts the chunk among the skipped bytes.
  void skip(const Layout::Chunk& chunk);
  // Reads the chunk, padding included, and verifies its checksum.
  void read_chunk(const Layout::Chunk& chunk, std::byte* destination) const;

  const Layout& layout() const { return *layout_; }
  bool is_write() const { return direction_ == Direction::kWrite; }

 private:
  void run_step(const std::function<void()>& work, bool finishes_chunk);
  bool begin_step();
  void end_step(bool finishes_chunk);
  void fail(std::exception_ptr error);
  bool is_done() const { return running_steps_ == 0 && (stopped_ || remaining_chunks_ == 0); }

  const std::shared_ptr<Layout> layout_;
  const Direction direction_;

  mutable std::mutex mutex_;
  mutable std::condition_variable finished_;
  size_t remaining_chunks_;
  size_t running_steps_ = 0;
  std::atomic<size_t> skipped_bytes_{0};
  std::atomic<bool> stopped_{false};
  bool succeeded_ = false;
  std::exception_ptr error_;
  Clock::time_point began_, ended_;
};

}  // namespace offload
