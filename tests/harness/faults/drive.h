// A watched directory, and the faults that its files suffer.
//
// Nothing here takes a lock, so a process may fork at any moment.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <string>

namespace faults {

using Number = std::atomic<int64_t>;

// Python reads and writes these two structures in place: keep them in step with __init__.py.
struct Operation {
  Number error{0};
  Number successes_first{0};
  Number failures_left{0};  // Negative for no end.
  Number max_bytes{-1};
  Number held{0};
  Number waiting{0};
  Number bytes{0};
};

struct State {
  Operation read, write, grow, open;
  Number capacity{-1};
  Number bytes_per_second{0};
  Number refuses_direct{0};
  Number refuses_tmpfile{0};
  Number corrupts_reads{0};
};

// Waits while the operation is held. Returns the errno that it must then fail with, or 0.
int admit(Operation& operation);

class Drive {
 public:
  static Drive& watch(const char* directory);
  static void forget_all();

  // Null for a file in no watched directory.
  static Drive* of_descriptor(int descriptor);
  static Drive* of_path(int directory_descriptor, const char* path);

  // How far the file may reach, given what the directory's other files take up.
  int64_t size_limit(int descriptor) const;
  // Sleeps until a transfer that began at `start` would have ended at the rate limit.
  void pace(int64_t start_nanoseconds, size_t bytes);

  State state;

 private:
  explicit Drive(const char* directory) : prefix_(std::string(directory) + "/") {}

  static Drive* containing(const std::string& path);
  bool contains(const std::string& path) const { return (path + "/").rfind(prefix_, 0) == 0; }

  const std::string prefix_;
  Number busy_until_{0};
  Drive* next_ = nullptr;
};

int64_t now_nanoseconds();

}  // namespace faults
