#include "python/callback_transfer.h"

#include <pthread.h>
#include <pybind11/stl.h>

#include <cerrno>
#include <shared_mutex>
#include <variant>

#include "io/error.h"
#include "io/io_queue.h"
#include "memory/heap.h"

namespace offload {
namespace {

std::atomic<bool> callbacks_stopped{false};

// Each running call holds it shared.
std::shared_mutex& running_callbacks() {
  // Never destroyed, as workers may outlive static destructors. A forked child may inherit it locked.
  static std::shared_mutex* mutex = [] {
    pthread_atfork(nullptr, nullptr, [] { new (mutex) std::shared_mutex; });
    return new std::shared_mutex;
  }();
  return *mutex;
}

class CallbackTransfer : public Transfer {
 public:
  CallbackTransfer(std::shared_ptr<Layout> layout, Direction direction, pybind11::handle move_chunk,
                   std::shared_ptr<const cuda::Barrier> after)
      : Transfer(std::move(layout), direction), move_chunk_(move_chunk), earlier_work_(std::move(after)) {}

 private:
  using Failure = std::pair<int, std::string>;
  using Outcome = std::variant<Failure, bool>;  // true if a write found its bytes on the disk already

  void move(Layout::Chunk& chunk) override {
    if (earlier_work_) earlier_work_->wait([this] { return stopped(); });
    final_step([&] {
      const Outcome outcome = call(&chunk - layout().chunks.data());
      if (const auto* failure = std::get_if<Failure>(&outcome)) {
        throw IoError(failure->first, failure->second, chunk.queue->file().directory());
      }
      if (std::get<bool>(outcome)) skip(chunk);
    });
  }

  Outcome call(size_t index) const {
    std::shared_lock running(running_callbacks());
    if (callbacks_stopped) return Failure(ECANCELED, "the interpreter is exiting");
    pybind11::gil_scoped_acquire locked;
    try {
      return move_chunk_(index).cast<Outcome>();
    } catch (const std::exception& error) {
      return Failure(EIO, error.what());  // The Python exception itself must not outlive the GIL.
    }
  }

  void on_success() override {
    if (!earlier_work_) heap::trim_if_grown(layout().nbytes);
  }

  const pybind11::handle move_chunk_;
  const std::shared_ptr<const cuda::Barrier> earlier_work_;
};

}  // namespace

std::shared_ptr<Transfer> make_callback_transfer(std::shared_ptr<Layout> layout,
                                                 Transfer::Direction direction, pybind11::handle move_chunk,
                                                 std::shared_ptr<const cuda::Barrier> after) {
  return std::make_shared<CallbackTransfer>(std::move(layout), direction, move_chunk, after);
}

void stop_callbacks() {
  callbacks_stopped = true;
  std::lock_guard none_running(running_callbacks());
}

}  // namespace offload
