#include "stream.h"

#include <thread>

// Weak, so that the library also loads into programs other than Python.
extern "C" {
[[gnu::weak]] int Py_IsInitialized();
[[gnu::weak]] int PyGILState_Check();
[[gnu::weak]] void* PyEval_SaveThread();
[[gnu::weak]] void PyEval_RestoreThread(void* thread);
}

namespace standin {

bool is_reached(const Completion& completion) {
  return !completion.valid() || completion.wait_for(Seconds(0)) == std::future_status::ready;
}

void wait_for(const Completion& completion) {
  if (is_reached(completion)) return;
  // Simulated kernels need the GIL and real ones don't, so a caller that holds it must lend it out.
  const bool holds_gil = Py_IsInitialized && Py_IsInitialized() && PyGILState_Check();
  void* thread = holds_gil ? PyEval_SaveThread() : nullptr;
  completion.wait();
  if (holds_gil) PyEval_RestoreThread(thread);
}

void Brake::slow_down(Seconds per_task) {
  std::lock_guard lock(mutex_);
  delay_ = per_task;
}

void Brake::hold() {
  std::lock_guard lock(mutex_);
  if (gate_.valid()) return;
  opener_ = {};
  gate_ = opener_.get_future();
}

void Brake::release() {
  std::lock_guard lock(mutex_);
  if (!gate_.valid()) return;
  opener_.set_value(Clock::now());
  gate_ = {};
}

void Brake::reset() {
  slow_down(Seconds(0));
  release();
}

Seconds Brake::delay() {
  std::lock_guard lock(mutex_);
  return delay_;
}

Completion Brake::gate() {
  std::lock_guard lock(mutex_);
  return gate_;
}

Completion Stream::push(Task task) {
  std::lock_guard lock(mutex_);
  // Torch makes streams by the hundred and uses few, so the thread starts with the first task.
  if (!last_.valid()) std::thread(&Stream::serve, this).detach();
  last_ = task.done.get_future();
  queue_.push_back(std::move(task));
  pushed_.notify_one();
  return last_;
}

Completion Stream::last() {
  std::lock_guard lock(mutex_);
  return last_;
}

Stream::Task Stream::pop() {
  std::unique_lock lock(mutex_);
  pushed_.wait(lock, [this] { return !queue_.empty(); });
  Task task = std::move(queue_.front());
  queue_.pop_front();
  return task;
}

void Stream::serve() {
  while (true) {
    Task task = pop();
    for (const Completion& prerequisite : task.prerequisites) {
      if (prerequisite.valid()) prerequisite.wait();
    }
    if (task.work) {
      std::this_thread::sleep_for(task.delay);
      task.work();
    }
    task.done.set_value(Clock::now());
  }
}

void Event::record(Completion completion) {
  std::lock_guard lock(mutex_);
  recorded_ = std::move(completion);
}

Completion Event::recorded() {
  std::lock_guard lock(mutex_);
  return recorded_;
}

}  // namespace standin
