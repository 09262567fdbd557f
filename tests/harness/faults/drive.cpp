#include "drive.h"

#include <fcntl.h>
#include <sys/stat.h>

#include <algorithm>
#include <chrono>
#include <filesystem>
#include <limits>
#include <map>
#include <thread>

namespace faults {
namespace {

namespace fs = std::filesystem;

constexpr std::chrono::microseconds kHoldPollInterval{500};
constexpr char kDescriptors[] = "/proc/self/fd/";

// Newest first. Drives are never freed, since a call in progress may still be using one.
std::atomic<Drive*> watched{nullptr};

// This also works for a file that has no name: it reads "/directory/#1234 (deleted)".
fs::path target_of(const fs::path& link) {
  std::error_code ignored;
  return fs::read_symlink(link, ignored);
}

fs::path path_of(int descriptor) { return target_of(kDescriptors + std::to_string(descriptor)); }

// Uses up one turn, if there is any. A negative count never runs out.
bool take_turn(Number& turns) {
  int64_t left = turns;
  while (left > 0 && !turns.compare_exchange_weak(left, left - 1)) {
  }
  return left != 0;
}

}  // namespace

int64_t now_nanoseconds() {
  return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
}

int admit(Operation& operation) {
  if (operation.held) {
    ++operation.waiting;
    while (operation.held) std::this_thread::sleep_for(kHoldPollInterval);
    --operation.waiting;
  }
  const int error = operation.error;
  return error && !take_turn(operation.successes_first) && take_turn(operation.failures_left) ? error : 0;
}

Drive& Drive::watch(const char* directory) {
  auto* drive = new Drive(directory);
  drive->next_ = watched;
  watched = drive;
  return *drive;
}

void Drive::forget_all() { watched = nullptr; }

Drive* Drive::containing(const std::string& path) {
  Drive* drive = watched;
  while (drive && !drive->contains(path)) drive = drive->next_;
  return drive;
}

Drive* Drive::of_descriptor(int descriptor) { return watched ? containing(path_of(descriptor)) : nullptr; }

Drive* Drive::of_path(int directory_descriptor, const char* path) {
  if (!watched) return nullptr;
  std::error_code ignored;
  const fs::path base =
      directory_descriptor == AT_FDCWD ? fs::current_path(ignored) : path_of(directory_descriptor);
  const fs::path full = base / path;
  // A nameless file is reopened through its descriptor's link, which leads to no path that exists.
  const fs::path target = target_of(full);
  return containing(fs::weakly_canonical(full.parent_path() / (target.empty() ? full : target), ignored));
}

int64_t Drive::size_limit(int descriptor) const {
  const int64_t capacity = state.capacity;
  if (capacity < 0) return std::numeric_limits<int64_t>::max();

  std::map<ino_t, int64_t> sizes;
  struct stat status;
  const auto count = [&](const fs::path& path) {
    if (stat(path.c_str(), &status) == 0 && S_ISREG(status.st_mode)) sizes[status.st_ino] = status.st_size;
  };
  std::error_code ignored;
  for (const auto& named : fs::recursive_directory_iterator(prefix_, ignored)) count(named);
  for (const auto& link : fs::directory_iterator(kDescriptors, ignored)) {
    if (contains(target_of(link))) count(link);
  }
  if (fstat(descriptor, &status) == 0) sizes.erase(status.st_ino);

  int64_t limit = capacity;
  for (const auto& [inode, size] : sizes) limit -= size;
  return limit;
}

void Drive::pace(int64_t start_nanoseconds, size_t bytes) {
  const int64_t rate = state.bytes_per_second;
  if (rate <= 0) return;
  const auto duration = static_cast<int64_t>(1e9 * bytes / rate);
  int64_t busy_until = busy_until_;
  int64_t end;
  do {
    end = std::max(busy_until, start_nanoseconds) + duration;
  } while (!busy_until_.compare_exchange_weak(busy_until, end));
  std::this_thread::sleep_for(std::chrono::nanoseconds(end - now_nanoseconds()));
}

}  // namespace faults

extern "C" {

faults::State* faults_watch(const char* directory) { return &faults::Drive::watch(directory).state; }

void faults_forget_all() { faults::Drive::forget_all(); }

}  // extern "C"
