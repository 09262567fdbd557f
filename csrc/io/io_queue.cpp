#include "io/io_queue.h"

#include <pthread.h>

#include <algorithm>
#include <iterator>

namespace offload {
namespace {

// Waking a thread can cost the caller more than all the rest of a hook. So while tasks keep coming, one idle
// worker polls for them, and wakes the others.
constexpr auto kPollInterval = std::chrono::microseconds(200);
constexpr auto kPollingLasts = std::chrono::milliseconds(2);

thread_local bool on_worker_thread = false;

}  // namespace

IoQueue::IoQueue(File file) : file_(std::move(file)) {
  try {
    for (int i = 0; i < kWorkers; ++i) workers_.emplace_back(&IoQueue::work, this);
  } catch (...) {
    stop();
    throw;
  }
}

IoQueue::~IoQueue() { stop(); }

void IoQueue::push(Task task, Transfer::Direction direction) {
  {
    std::lock_guard lock(mutex_);
    last_push_ = task.queued;
    (direction == Transfer::Direction::kWrite ? writes_ : reads_).push_back(std::move(task));
    if (has_poller_ || waking_) return;
    waking_ = sleeping_ > 0;
  }
  changed_.notify_one();
}

void IoQueue::hurry(const Transfer& transfer) {
  std::lock_guard lock(mutex_);
  const auto wanted = std::stable_partition(
      reads_.begin(), reads_.end(), [&](const Task& task) { return task.transfer.get() != &transfer; });
  std::move(wanted, reads_.end(), std::back_inserter(urgent_reads_));
  reads_.erase(wanted, reads_.end());
  if (!urgent_reads_.empty()) changed_.notify_one();
}

void IoQueue::write(iovec* parts, int count, uint64_t offset, size_t bytes) {
  write_meter_.begin();
  try {
    file_.write(parts, count, offset);
  } catch (...) {
    write_meter_.end(0);
    throw;
  }
  write_meter_.end(bytes);
}

bool IoQueue::is_worker_thread() { return on_worker_thread; }

void IoQueue::work() {
  on_worker_thread = true;
  pthread_setname_np(pthread_self(), "offload-io");
  // The same share of the processor, but waking a worker doesn't throw the training thread off its core.
  const sched_param none{};
  pthread_setschedparam(pthread_self(), SCHED_BATCH, &none);
  std::unique_lock lock(mutex_);
  while (!stopping_) {
    if (!urgent_reads_.empty()) {
      run_first(urgent_reads_, lock);
    } else if (!reads_.empty()) {
      run_first(reads_, lock);
    } else if (!writes_.empty()) {
      serve_write(lock);
    } else {
      idle(lock);
    }
  }
}

void IoQueue::idle(std::unique_lock<std::mutex>& lock) {
  if (!has_poller_ && Clock::now() < last_push_ + kPollingLasts) {
    has_poller_ = true;
    sleep_until(Clock::now() + kPollInterval, lock);
    has_poller_ = false;
  } else {
    sleep_until(std::nullopt, lock);
  }
}

void IoQueue::sleep_until(std::optional<Clock::time_point> deadline, std::unique_lock<std::mutex>& lock) {
  ++sleeping_;
  deadline ? void(changed_.wait_until(lock, *deadline)) : changed_.wait(lock);
  --sleeping_;
  waking_ = false;
}

// A capped write waits in the queue, not in a worker, so that reads pass it.
void IoQueue::serve_write(std::unique_lock<std::mutex>& lock) {
  const Task& task = writes_.front();
  if (task.transfer->stopped()) return run_first(writes_, lock);
  if (task.max_rate > 0) {
    const auto now = Clock::now();
    const auto due = Throttle::of_process().admit(task.bytes, task.max_rate, task.queued, now);
    if (due > now) return sleep_until(due, lock);
  }
  run_first(writes_, lock);
}

void IoQueue::run_first(std::deque<Task>& tasks, std::unique_lock<std::mutex>& lock) {
  Task task = std::move(tasks.front());
  tasks.pop_front();
  const bool more = !(urgent_reads_.empty() && reads_.empty() && writes_.empty());
  const bool needs_poller = !has_poller_ && Clock::now() < last_push_ + kPollingLasts;
  lock.unlock();
  if (more || needs_poller) changed_.notify_one();
  task.transfer->run(task.chunk_index);
  task.transfer.reset();
  lock.lock();
}

void IoQueue::stop() {
  {
    std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  changed_.notify_all();
  for (auto& worker : workers_) worker.join();
}

}  // namespace offload
