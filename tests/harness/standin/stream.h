// A stream is a thread that runs its queue of tasks in order.
#pragma once

#include <chrono>
#include <condition_variable>
#include <deque>
#include <functional>
#include <future>
#include <mutex>
#include <vector>

namespace standin {

using Clock = std::chrono::steady_clock;
using Seconds = std::chrono::duration<double>;
using Work = std::function<void()>;

// Becomes ready, with the time of day, when a task has run. An empty one counts as reached.
using Completion = std::shared_future<Clock::time_point>;

bool is_reached(const Completion& completion);
void wait_for(const Completion& completion);

// How a test holds back the tasks that are queued from now on.
class Brake {
 public:
  void slow_down(Seconds per_task);
  void hold();
  void release();
  void reset();

  Seconds delay();
  Completion gate();

 private:
  std::mutex mutex_;
  Seconds delay_{0};
  std::promise<Clock::time_point> opener_;
  Completion gate_;
};

class Stream {
 public:
  struct Task {
    std::vector<Completion> prerequisites;
    Seconds delay{0};
    Work work;
    std::promise<Clock::time_point> done;
  };

  Stream(int device, bool blocking) : device(device), blocking(blocking) {}

  Completion push(Task task);
  Completion last();

  const int device;
  const bool blocking;  // Takes turns with the device's default stream.
  Brake brake;

 private:
  Task pop();
  [[noreturn]] void serve();

  std::mutex mutex_;
  std::condition_variable pushed_;
  std::deque<Task> queue_;
  Completion last_;
};

class Event {
 public:
  Event(int device, bool timed) : device(device), timed(timed) {}

  void record(Completion completion);
  Completion recorded();

  const int device;
  const bool timed;

 private:
  std::mutex mutex_;
  Completion recorded_;
};

}  // namespace standin
