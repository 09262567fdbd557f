#pragma once

#include <sys/uio.h>

#include <cstddef>
#include <cstdint>
#include <string>

namespace offload {

// Whole reads and writes on a descriptor that the caller keeps open. Neither leaves page cache behind.
class File {
 public:
  File() = default;
  File(int descriptor, std::string directory);

  // Consumes `parts`.
  void write(iovec* parts, int count, uint64_t offset) const;
  void read(std::byte* data, size_t length, uint64_t offset) const;

  // Makes sure that the file system has blocks for this range, where it can promise that.
  void allocate(uint64_t offset, uint64_t length) const;

  const std::string& directory() const { return directory_; }

 private:
  bool can_continue_after(size_t count) const;

  int descriptor_ = -1;
  bool direct_ = false;
  std::string directory_;
};

}  // namespace offload
