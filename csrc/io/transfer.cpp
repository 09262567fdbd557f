#include "io/transfer.h"

#include <algorithm>
#include <cerrno>
#include <cstring>

#include "io/error.h"
#include "io/io_queue.h"
#include "memory/mapping.h"

namespace offload {
namespace {

constexpr size_t kComparedAtOnce = 512 << 10;

// A read in place of a write doesn't wear the drive. If it fails, the write puts things right.
bool disk_has(const Layout::Chunk& chunk, const iovec* parts, int count) try {
  const Mapping buffer(std::min(chunk.length, kComparedAtOnce));
  uint64_t offset = chunk.file_offset;
  for (const iovec* part = parts; part != parts + count; offset += part->iov_len, ++part) {
    for (size_t done = 0; done < part->iov_len; done += buffer.size()) {
      const size_t length = std::min(buffer.size(), part->iov_len - done);
      chunk.queue->file().read(buffer.data(), length, offset + done);
      if (std::memcmp(buffer.data(), static_cast<const std::byte*>(part->iov_base) + done, length))
        return false;
    }
  }
  return true;
} catch (const IoError&) {
  return false;
}

}  // namespace

Transfer::Transfer(std::shared_ptr<Layout> layout, Direction direction)
    : layout_(std::move(layout)), direction_(direction), remaining_chunks_(layout_->chunks.size()) {}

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
    move(layout_->chunks[chunk_index]);
  } catch (...) {
    fail(std::current_exception());
  }
}

void Transfer::write_chunk(Layout::Chunk& chunk, const std::byte* payload, iovec* parts, int count) {
  const auto crc = layout_->checksum_of(chunk, payload);
  // Equal checksums prove nothing: a program's changes are not random.
  if (chunk.is_on_disk && crc == chunk.crc && disk_has(chunk, parts, count)) return skip(chunk);
  chunk.is_on_disk = false;
  chunk.crc.reset();
  chunk.queue->write(parts, count, chunk.file_offset, chunk.length);
  // After a cancel, the caller may have changed the bytes while they were being written.
  if (stopped_) return;
  chunk.crc = crc;
  chunk.is_on_disk = true;
}

void Transfer::skip(const Layout::Chunk& chunk) { skipped_bytes_ += layout_->payload(chunk).length; }

void Transfer::read_chunk(const Layout::Chunk& chunk, std::byte* destination) const {
  const File& file = chunk.queue->file();
  file.read(destination, chunk.length, chunk.file_offset);
  if (layout_->checksum_of(chunk, destination + layout_->payload(chunk).in_chunk) != chunk.crc) {
    throw IoError(EBADMSG, "checksum mismatch: the scratch file is corrupted", file.directory());
  }
}

void Transfer::run_step(const std::function<void()>& work, bool finishes_chunk) {
  if (!begin_step()) return;
  try {
    work();
  } catch (...) {
    fail(std::current_exception());
  }
  end_step(finishes_chunk);
}

bool Transfer::begin_step() {
  std::lock_guard lock(mutex_);
  if (stopped_) return false;
  if (began_ == Clock::time_point()) began_ = Clock::now();
  ++running_steps_;
  return true;
}

void Transfer::end_step(bool finishes_chunk) {
  std::unique_lock lock(mutex_);
  ended_ = Clock::now();
  if (finishes_chunk && --remaining_chunks_ == 0 && !stopped_) {
    succeeded_ = true;
    lock.unlock();
    on_success();
    lock.lock();
  }
  --running_steps_;
  if (is_done()) finished_.notify_all();
}

void Transfer::fail(std::exception_ptr error) {
  std::lock_guard lock(mutex_);
  if (!error_) error_ = std::move(error);
  stopped_ = true;
  finished_.notify_all();
}

}  // namespace offload
