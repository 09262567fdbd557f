#pragma once

#include <stdexcept>
#include <string>
#include <system_error>

namespace offload {

// Reaches Python as OSError(code, what(), directory).
struct IoError : std::runtime_error {
  IoError(int code, const std::string& cause, std::string directory = {})
      : std::runtime_error(cause), code(code), directory(std::move(directory)) {}

  int code;
  std::string directory;
};

// An error for a failed system call: "write: No space left on device".
inline IoError call_failed(const std::string& call, int code, std::string directory = {}) {
  return IoError(code, call + ": " + std::generic_category().message(code), std::move(directory));
}

}  // namespace offload
