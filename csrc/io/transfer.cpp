#include "io/transfer.h"

#include <cerrno>

#include "io/error.h"
#include "io/io_queue.h"

namespace offload {

Transfer::Transfer(std::shared_ptr<Layout> layout, Direction direction)
    : layout_(std::move(layout)), direction_(direction), remaining_(layout_->chunks.size()) {}

void Transfer::start(double max_rate) {
  const auto now = Clock::now();
  for (size_t index = 0; index < layout_->chunks.size(); ++index) {
    const auto& chunk = layout_->chunks[index];
    chunk.queue->push({shared_from_this(), index, chunk.length, now, max_rate}, direction_);
  }
}

void Transfer::hurry() {
  const IoQueue* previous = nullptr;
  for (const auto& chunk : layout_->chunks) {
    if (chunk.queue != previous) chunk.queue->hurry(*this);
    previous = chunk.queue;
  }
}

bool Transfer::cancel() {
  std::lock_guard lock(mutex_);
  if (succeeded_) return false;
  stopped_ = true;
  finished_.notify_all();
  return true;
}

bool Transfer::done() const {
  std::lock_guard lock(mutex_);
  return is_done();
}

bool Transfer::wait(Seconds timeout) const {
  std::unique_lock lock(mutex_);
  return finished_.wait_for(lock, timeout, [this] { return is_done(); });
}

void Transfer::check() const {
  std::lock_guard lock(mutex_);
  if (error_) std::rethrow_exception(error_);
  if (!succeeded_) throw IoError(ECANCELED, "the transfer did not finish");
}

std::pair<Clock::time_point, Clock::time_point> Transfer::span() const {
  std::lock_guard lock(mutex_);
  return {began_, ended_};
}

void Transfer::run(size_t chunk_index) {
  if (stopped_) return;
  try {
    await_ready();
  } catch (...) {
    fail(std::current_exception());
  }
  if (!begin_chunk()) return;
  try {
    move(layout_->chunks[chunk_index]);
  } catch (...) {
    fail(std::current_exception());
  }
  end_chunk();
}

bool Transfer::begin_chunk() {
  std::lock_guard lock(mutex_);
  if (stopped_) return false;
  if (began_ == Clock::time_point()) began_ = Clock::now();
  ++running_;
  return true;
}

void Transfer::end_chunk() {
  std::unique_lock lock(mutex_);
  ended_ = Clock::now();
  if (--remaining_ == 0 && !stopped_) {
    succeeded_ = true;
    lock.unlock();
    on_success();
    lock.lock();
  }
  --running_;
  if (is_done()) finished_.notify_all();
}

void Transfer::fail(std::exception_ptr error) {
  std::lock_guard lock(mutex_);
  if (!error_) error_ = std::move(error);
  stopped_ = true;
  finished_.notify_all();
}

}  // namespace offload
