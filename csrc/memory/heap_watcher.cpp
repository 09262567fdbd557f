#include "memory/heap_watcher.h"

#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <system_error>
#include <thread>

#include "memory/heap.h"

namespace offload::heap {
namespace {

using Clock = std::chrono::steady_clock;
using Seconds = std::chrono::duration<double>;

// The thread sleeps for as long as page faults at this rate would take to reach the ceiling.
constexpr double kFastestGrowth = 20e9;
constexpr double kShortestSleep = 0.0005, kLongestSleep = 0.02;
// Live memory may be above the ceiling. The next trim then waits until there is something to gain.
constexpr size_t kLeastGain = 2 << 20;

// These have no destructors, so the thread may outlive the interpreter.
std::atomic<size_t> current_ceiling{0};
std::atomic<Clock::time_point> deadline{};
std::atomic<bool> has_trimmed{false};
// A forked child inherits this, but not the thread.
std::atomic<pid_t> watched_process{0};

bool is_wanted() { return Clock::now() < deadline.load(); }

void watch() {
  do {
    size_t after_trim = 0;
    while (is_wanted()) {
      const size_t resident = resident_bytes(), ceiling = current_ceiling;
      after_trim = std::min(after_trim, resident);
      if (resident > std::max(ceiling, after_trim + kLeastGain)) {
        trim();
        after_trim = resident_bytes();
        has_trimmed = true;
      }
      const double room = ceiling - std::min(ceiling, resident);
      std::this_thread::sleep_for(Seconds(std::clamp(room / kFastestGrowth, kShortestSleep, kLongestSleep)));
    }
    watched_process = 0;
    // A call that came just before that line has started no thread.
  } while (is_wanted() && watched_process.exchange(getpid()) == 0);
}

}  // namespace

bool keep_below(size_t ceiling, double seconds) {
  current_ceiling = ceiling;
  deadline = Clock::now() + std::chrono::duration_cast<Clock::duration>(Seconds(seconds));
  if (seconds > 0 && hoards_freed_memory() && watched_process.exchange(getpid()) != getpid()) {
    try {
      std::thread(watch).detach();
    } catch (const std::system_error&) {  // The process may have no more threads. The hooks still trim.
      watched_process = 0;
    }
  }
  return has_trimmed.exchange(false);
}

}  // namespace offload::heap
