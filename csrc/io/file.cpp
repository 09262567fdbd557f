#include "io/file.h"

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>

#include "io/error.h"
#include "memory/mapping.h"

namespace offload {

File::File(int descriptor, std::string directory)
    : descriptor_(descriptor), directory_(std::move(directory)) {
  const int flags = fcntl(descriptor, F_GETFL);
  if (flags < 0) throw call_failed("fcntl", errno, directory_);
  direct_ = flags & O_DIRECT;
  // Read-ahead would fill the cache beyond the ranges that are dropped below.
  if (!direct_) posix_fadvise(descriptor, 0, 0, POSIX_FADV_RANDOM);
}

void File::write(iovec* parts, int count, uint64_t offset) const {
  uint64_t end = offset;
  while (count > 0) {
    const ssize_t written = pwritev(descriptor_, parts, count, end);
    if (written < 0 && errno == EINTR) continue;
    if (written < 0) throw call_failed("write", errno, directory_);
    if (!can_continue_after(written)) throw IoError(EIO, "short write", directory_);
    end += written;
    size_t rest = written;
    for (; count > 0 && rest >= parts->iov_len; ++parts, --count) rest -= parts->iov_len;
    if (count > 0) *parts = {static_cast<std::byte*>(parts->iov_base) + rest, parts->iov_len - rest};
  }
  if (direct_) return;
  // Only clean pages can be dropped, and a buffered write reports its errors here.
  constexpr int kWriteAndWait =
      SYNC_FILE_RANGE_WAIT_BEFORE | SYNC_FILE_RANGE_WRITE | SYNC_FILE_RANGE_WAIT_AFTER;
  if (sync_file_range(descriptor_, offset, end - offset, kWriteAndWait) < 0 && errno != ENOSYS) {
    throw call_failed("write", errno, directory_);
  }
  posix_fadvise(descriptor_, offset, end - offset, POSIX_FADV_DONTNEED);
}

void File::read(std::byte* data, size_t length, uint64_t offset) const {
  for (size_t done = 0; done < length;) {
    const ssize_t count = pread(descriptor_, data + done, length - done, offset + done);
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) throw call_failed("read", errno, directory_);
    if (!can_continue_after(count))
      throw IoError(EIO, "short read: the scratch file is truncated", directory_);
    done += count;
  }
  if (!direct_) posix_fadvise(descriptor_, offset, length, POSIX_FADV_DONTNEED);
}

void File::allocate(uint64_t offset, uint64_t length) const {
  // Not posix_fallocate, which would write every block where the file system lacks the call.
  while (fallocate(descriptor_, 0, offset, length) < 0) {
    if (errno == EOPNOTSUPP || errno == ENOSYS) return;
    if (errno != EINTR) throw call_failed("fallocate", errno, directory_);
  }
}

bool File::can_continue_after(size_t count) const { return count > 0 && (!direct_ || count % kPage == 0); }

}  // namespace offload
