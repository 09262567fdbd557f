#pragma once

#include <condition_variable>
#include <deque>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>
#include <vector>

#include "io/file.h"
#include "io/pacing.h"
#include "io/transfer.h"

namespace offload {

// The threads that serve one scratch file: urgent reads first, then other reads, then writes.
class IoQueue {
 public:
  static constexpr int kWorkers = 8;

  struct Task {
    std::shared_ptr<Transfer> transfer;
    size_t chunk_index;
    size_t bytes;
    Clock::time_point queued;
    double max_rate;
  };

  // Transfers to and from RAM need the threads, but no file.
  explicit IoQueue(File file = {});
  ~IoQueue();

  void push(Task task, Transfer::Direction direction);
  void hurry(const Transfer& transfer);

  // Writes to the file, and counts the time towards the drive's speed.
  void write(iovec* parts, int count, uint64_t offset, size_t bytes);

  static bool is_worker_thread();

  SpeedMeter& write_meter() { return write_meter_; }
  const File& file() const { return file_; }

 private:
  void work();
  void idle(std::unique_lock<std::mutex>& lock);
  void sleep_until(std::optional<Clock::time_point> deadline, std::unique_lock<std::mutex>& lock);
  void serve_write(std::unique_lock<std::mutex>& lock);
  void run_first(std::deque<Task>& tasks, std::unique_lock<std::mutex>& lock);
  void stop();

  const File file_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<Task> urgent_reads_, reads_, writes_;
  SpeedMeter write_meter_;
  Clock::time_point last_push_;
  int sleeping_ = 0;
  bool waking_ = false;  // A sleeper has been told, and will wake the others.
  bool has_poller_ = false;
  bool stopping_ = false;
  std::vector<std::thread> workers_;
};

}  // namespace offload
