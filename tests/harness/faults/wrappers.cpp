// Takes the place of libc's file calls. Those for files in no watched directory pass straight through.
#undef _FORTIFY_SOURCE  // It would define some of these functions inline.

#include <dlfcn.h>
#include <fcntl.h>
#include <sys/uio.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdarg>
#include <vector>

#include "drive.h"

// libc's own version of a function.
#define REAL(name)                                                                       \
  ([] {                                                                                  \
    static const auto real = reinterpret_cast<decltype(&name)>(dlsym(RTLD_NEXT, #name)); \
    return real;                                                                         \
  }())

using faults::admit;
using faults::Drive;

namespace {

constexpr int64_t kBlockSize = 4096;

int fail_with(int error) {
  errno = error;
  return -1;
}

std::vector<iovec> first_bytes(const iovec* parts, int count, int64_t limit) {
  std::vector<iovec> kept(parts, parts + count);
  if (limit < 0) return kept;
  for (iovec& part : kept) {
    part.iov_len = std::min<size_t>(part.iov_len, limit);
    limit -= part.iov_len;
  }
  return kept;
}

int64_t total_size(const std::vector<iovec>& parts) {
  int64_t size = 0;
  for (const iovec& part : parts) size += part.iov_len;
  return size;
}

template <typename Call>
ssize_t transfer(Drive& drive, faults::Operation& operation, Call call) {
  const int64_t start = faults::now_nanoseconds();
  const ssize_t moved = call();
  if (moved > 0) {
    drive.pace(start, moved);
    operation.bytes += moved;
  }
  return moved;
}

// The errno with which reserving space up to `end` must fail, or 0.
int allocation_error(int descriptor, int64_t end) {
  Drive* drive = Drive::of_descriptor(descriptor);
  if (!drive) return 0;
  if (const int error = admit(drive->state.grow)) return error;
  return end > drive->size_limit(descriptor) ? ENOSPC : 0;
}

bool is_tmpfile(int flags) { return (flags & O_TMPFILE) == O_TMPFILE; }

mode_t mode_argument(int flags, va_list rest) {
  return (flags & O_CREAT) || is_tmpfile(flags) ? va_arg(rest, mode_t) : 0;
}

int open_file(int directory, const char* path, int flags, mode_t mode) {
  if (Drive* drive = Drive::of_path(directory, path)) {
    if (is_tmpfile(flags) && drive->state.refuses_tmpfile) return fail_with(EOPNOTSUPP);
    if ((flags & O_DIRECT) && drive->state.refuses_direct) return fail_with(EINVAL);
    if (const int error = admit(drive->state.open)) return fail_with(error);
  }
  return REAL(openat)(directory, path, flags, mode);
}

}  // namespace

extern "C" {

ssize_t preadv2(int descriptor, const iovec* parts, int count, off_t offset, int flags) {
  Drive* drive = Drive::of_descriptor(descriptor);
  if (!drive) return REAL(preadv2)(descriptor, parts, count, offset, flags);
  if (const int error = admit(drive->state.read)) return fail_with(error);

  const std::vector<iovec> allowed = first_bytes(parts, count, drive->state.read.max_bytes);
  const ssize_t moved = transfer(*drive, drive->state.read, [&] {
    return REAL(preadv2)(descriptor, allowed.data(), count, offset, flags);
  });
  if (moved > 0 && drive->state.corrupts_reads) {
    const iovec& first = *std::find_if(parts, parts + count, [](iovec part) { return part.iov_len > 0; });
    static_cast<char*>(first.iov_base)[std::min<size_t>(first.iov_len, moved) / 2] ^= 1;
  }
  return moved;
}

ssize_t pwritev2(int descriptor, const iovec* parts, int count, off_t offset, int flags) {
  Drive* drive = Drive::of_descriptor(descriptor);
  if (!drive) return REAL(pwritev2)(descriptor, parts, count, offset, flags);
  if (const int error = admit(drive->state.write)) return fail_with(error);

  std::vector<iovec> allowed = first_bytes(parts, count, drive->state.write.max_bytes);
  // A drive that fills up takes the whole blocks that fit, and only the next write fails.
  const int64_t room = drive->size_limit(descriptor) - std::max<off_t>(offset, 0);
  if (total_size(allowed) > room) {
    if (room < kBlockSize) return fail_with(ENOSPC);
    allowed = first_bytes(parts, count, room / kBlockSize * kBlockSize);
  }
  return transfer(*drive, drive->state.write,
                  [&] { return REAL(pwritev2)(descriptor, allowed.data(), count, offset, flags); });
}

ssize_t preadv(int descriptor, const iovec* parts, int count, off_t offset) {
  return offset < 0 ? fail_with(EINVAL) : preadv2(descriptor, parts, count, offset, 0);
}

ssize_t pwritev(int descriptor, const iovec* parts, int count, off_t offset) {
  return offset < 0 ? fail_with(EINVAL) : pwritev2(descriptor, parts, count, offset, 0);
}

ssize_t pread(int descriptor, void* buffer, size_t size, off_t offset) {
  const iovec whole{buffer, size};
  return preadv(descriptor, &whole, 1, offset);
}

ssize_t pwrite(int descriptor, const void* buffer, size_t size, off_t offset) {
  const iovec whole{const_cast<void*>(buffer), size};
  return pwritev(descriptor, &whole, 1, offset);
}

int fallocate(int descriptor, int mode, off_t offset, off_t size) {
  const int error = mode & FALLOC_FL_PUNCH_HOLE ? 0 : allocation_error(descriptor, offset + size);
  return error ? fail_with(error) : REAL(fallocate)(descriptor, mode, offset, size);
}

int posix_fallocate(int descriptor, off_t offset, off_t size) {
  const int error = allocation_error(descriptor, offset + size);
  return error ? error : REAL(posix_fallocate)(descriptor, offset, size);
}

// It only makes a hole, so it succeeds on a full drive.
int ftruncate(int descriptor, off_t size) noexcept {
  Drive* drive = Drive::of_descriptor(descriptor);
  const int error = drive ? admit(drive->state.grow) : 0;
  return error ? fail_with(error) : REAL(ftruncate)(descriptor, size);
}

int openat(int directory, const char* path, int flags, ...) {
  va_list rest;
  va_start(rest, flags);
  const mode_t mode = mode_argument(flags, rest);
  va_end(rest);
  return open_file(directory, path, flags, mode);
}

int open(const char* path, int flags, ...) {
  va_list rest;
  va_start(rest, flags);
  const mode_t mode = mode_argument(flags, rest);
  va_end(rest);
  return open_file(AT_FDCWD, path, flags, mode);
}

// What a build with _FORTIFY_SOURCE calls for an open() with no mode.
int __open_2(const char* path, int flags) { return open_file(AT_FDCWD, path, flags, 0); }

// The other way to ask for O_DIRECT.
int fcntl(int descriptor, int command, ...) {
  va_list rest;
  va_start(rest, command);
  const long argument = va_arg(rest, long);
  va_end(rest);
  if (command == F_SETFL && (argument & O_DIRECT)) {
    const Drive* drive = Drive::of_descriptor(descriptor);
    if (drive && drive->state.refuses_direct) return fail_with(EINVAL);
  }
  return REAL(fcntl)(descriptor, command, argument);
}

// On a 64-bit system these are second names for the same functions.
[[gnu::alias("preadv2")]] decltype(preadv2) preadv64v2;
[[gnu::alias("pwritev2")]] decltype(pwritev2) pwritev64v2;
[[gnu::alias("preadv")]] decltype(preadv) preadv64;
[[gnu::alias("pwritev")]] decltype(pwritev) pwritev64;
[[gnu::alias("pread")]] decltype(pread) pread64;
[[gnu::alias("pwrite")]] decltype(pwrite) pwrite64;
[[gnu::alias("fallocate")]] decltype(fallocate) fallocate64;
[[gnu::alias("posix_fallocate")]] decltype(posix_fallocate) posix_fallocate64;
[[gnu::alias("ftruncate")]] decltype(ftruncate) ftruncate64;
[[gnu::alias("openat")]] decltype(openat) openat64;
[[gnu::alias("open")]] decltype(open) open64;
[[gnu::alias("__open_2")]] decltype(__open_2) __open64_2;
[[gnu::alias("fcntl")]] decltype(fcntl) fcntl64;

}  // extern "C"
