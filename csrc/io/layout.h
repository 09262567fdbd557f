#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <tuple>
#include <vector>

namespace offload {

class IoQueue;

// The most that one system call moves, and the size of a staging slot.
constexpr size_t kChunkBytes = 4 << 20;

// A page-aligned range of a scratch file: queue, offset, length.
using Extent = std::tuple<IoQueue*, uint64_t, size_t>;

// Where one storage lies on disk. Its image there is `lead` zeros, its bytes, and zeros up to a whole page.
struct Layout {
  struct Chunk {
    IoQueue* queue;
    uint64_t file_offset;
    size_t position;  // in the image
    size_t length;
    std::optional<uint32_t> crc = {};  // of what the disk holds
    bool is_on_disk = false;
  };

  // The part of a chunk that is not padding.
  struct Payload {
    size_t in_chunk;
    size_t in_storage;
    size_t length;
  };

  Layout(const std::vector<Extent>& extents, size_t lead, size_t nbytes, bool checksum,
         size_t chunk_bytes = kChunkBytes);

  size_t image_bytes() const;
  Payload payload(const Chunk& chunk) const;

  // `bytes` is the chunk's payload. Empty if checksums are off.
  std::optional<uint32_t> checksum_of(const Chunk& chunk, const std::byte* bytes) const;

  size_t lead;
  size_t nbytes;
  bool checksum;
  std::vector<Chunk> chunks;
};

}  // namespace offload
