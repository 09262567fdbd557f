#include "io_queue.h"

#include <pthread.h>

#include <algorithm>
#include <iterator>

namespace offload {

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
    (direction == Transfer::Direction::kWrite ? writes_ : reads_).push_back(std::move(task));
  }
  changed_.notify_one();
}

void IoQueue::hurry(const Transfer& transfer) {
  std::lock_guard lock(mutex_);
  const auto wanted = std::stable_partition(
      reads_.begin(), reads_.end(), [&](const Task& task) { return task.transfer.get() != &transfer; });
  std::move(wanted, reads_.end(), std::back_inserter(urgent_reads_));
  reads_.erase(wanted, reads_.end());
}

double IoQueue::write_speed() const {
  std::lock_guard lock(mutex_);
  return write_meter_.bytes_per_second();
}

void IoQueue::work() {
  pthread_setname_np(pthread_self(), "offload-io");
  if (getenv("BATCH")) {
    sched_param none{};
    pthread_setschedparam(pthread_self(), SCHED_BATCH, &none);
  }
  std::unique_lock lock(mutex_);
  while (!stopping_) {
    if (!urgent_reads_.empty()) {
      run_first(urgent_reads_, lock);
    } else if (!reads_.empty()) {
      run_first(reads_, lock);
    } else if (!writes_.empty()) {
      serve_write(lock);
    } else {
      changed_.wait(lock);
    }
  }
}

// A capped write waits in the queue, not in a worker, so that reads pass it.
void IoQueue::serve_write(std::unique_lock<std::mutex>& lock) {
  const Task& task = writes_.front();
  if (task.transfer->stopped()) return run_first(writes_, lock);
  if (task.max_rate > 0) {
    const auto now = Clock::now();
    const auto due = Throttle::of_process().admit(task.bytes, task.max_rate, task.queued, now);
    if (due > now) {
      changed_.wait_until(lock, due);
      return;
    }
  }
  const size_t bytes = task.bytes;
  write_meter_.begin();
  run_first(writes_, lock);
  write_meter_.end(bytes);
}

void IoQueue::run_first(std::deque<Task>& tasks, std::unique_lock<std::mutex>& lock) {
  Task task = std::move(tasks.front());
  tasks.pop_front();
  lock.unlock();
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
