#pragma once

#include <cstddef>
#include <cstdint>

namespace offload {

// CRC32C (Castagnoli), by the CPU's own instruction where it has one.
uint32_t crc32c(const std::byte* data, size_t length);
// Of the bytes that gave `crc`, followed by these.
uint32_t extend_crc32c(uint32_t crc, const std::byte* data, size_t length);
uint32_t crc32c_portable(const std::byte* data, size_t length);
bool has_hardware_crc32c();

}  // namespace offload
