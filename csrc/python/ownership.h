// How Python owns the objects whose destructors wait for worker threads.
#pragma once

#include <pybind11/pybind11.h>

#include <memory>

#include "io/io_queue.h"

namespace offload {

// Rises in each forked child. Unlike getpid, it costs the hooks no system call.
inline unsigned fork_generation = 0;

// Destroys `object`, whose destructor may wait for workers, on a thread where that can end.
template <class T>
void destroy_safely(std::unique_ptr<T> object, unsigned generation) {
  if (generation != fork_generation) {
    object.release();  // A forked child has neither the threads nor the CUDA context, so it leaks.
  } else if (IoQueue::is_worker_thread()) {
    // The garbage collector ran inside a Python callback, and this worker would wait for itself.
    Py_AddPendingCall([](void* pending) { return delete static_cast<T*>(pending), 0; }, object.release());
  }
}

// Python's share of an object that must be destroyed without the GIL.
template <class T>
class Owned {
 public:
  explicit Owned(std::shared_ptr<T> object) : share_(new Share{std::move(object)}) {}
  ~Owned() { destroy_safely(std::move(share_), generation_); }

  const std::shared_ptr<T>& get() const { return share_->object; }
  T* operator->() const { return get().get(); }

 private:
  struct Share {
    ~Share() {
      pybind11::gil_scoped_release unlocked;
      object.reset();
    }
    std::shared_ptr<T> object;
  };

  std::unique_ptr<Share> share_;
  const unsigned generation_ = fork_generation;
};

// A transfer, and the Python objects that own its memory and extents. Dropping it cancels the transfer and
// waits for the running chunks, so a worker never touches what has been freed.
class TransferHandle {
 public:
  TransferHandle(std::shared_ptr<Transfer> transfer, pybind11::object holding)
      : work_(new Work{std::move(transfer), std::move(holding)}) {}
  ~TransferHandle() { destroy_safely(std::move(work_), generation_); }

  Transfer* operator->() const { return work_->transfer.get(); }

 private:
  struct Work {
    ~Work() {
      transfer->cancel();
      if (transfer->done()) return;
      pybind11::gil_scoped_release unlocked;
      while (!transfer->wait(Seconds(1))) {
      }
    }
    std::shared_ptr<Transfer> transfer;
    pybind11::object holding;
  };

  std::unique_ptr<Work> work_;
  const unsigned generation_ = fork_generation;
};

}  // namespace offload
