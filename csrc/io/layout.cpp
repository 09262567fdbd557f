#include "io/layout.h"

#include <algorithm>
#include <cerrno>

#include "io/checksum.h"
#include "io/error.h"
#include "memory/mapping.h"

namespace offload {

Layout::Layout(const std::vector<Extent>& extents, size_t lead, size_t nbytes, bool checksum,
               size_t chunk_bytes)
    : lead(lead), nbytes(nbytes), checksum(checksum) {
  size_t position = 0;
  for (const auto& [queue, offset, length] : extents) {
    if (!queue || offset % kPage || length % kPage) throw IoError(EINVAL, "extents must be whole pages");
    for (size_t done = 0; done < length; done += chunk_bytes) {
      chunks.push_back({queue, offset + done, position + done, std::min(chunk_bytes, length - done)});
    }
    position += length;
  }
  if (nbytes == 0 || lead >= kPage || position != image_bytes()) {
    throw IoError(EINVAL, "the extents do not match the size of the storage");
  }
}

size_t Layout::image_bytes() const { return round_up(lead + nbytes, kPage); }

Layout::Payload Layout::payload(const Chunk& chunk) const {
  const size_t begin = std::max(chunk.position, lead);
  const size_t end = std::min(chunk.position + chunk.length, lead + nbytes);
  return {begin - chunk.position, begin - lead, end - begin};
}

std::optional<uint32_t> Layout::checksum_of(const Chunk& chunk, const std::byte* bytes) const {
  return checksum ? std::optional(crc32c(bytes, payload(chunk).length)) : std::nullopt;
}

}  // namespace offload
