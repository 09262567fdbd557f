#pragma once

#include <pybind11/pybind11.h>

#include <optional>

namespace offload {

// CRC32C of host memory. It lets go of the GIL if that is worth it.
uint32_t checksum_at(uintptr_t address, size_t length);

// CRC32C of a torch tensor's values in the order of their addresses, an expanded dimension's only once. Of a
// large tensor it takes a few values from all over, unless `in_full`. It runs no operator and copies nothing.
// There is none for a tensor that isn't strided, isn't on the CPU, is empty or has had its storage freed.
std::optional<uint32_t> tensor_checksum(pybind11::handle tensor, bool in_full);

}  // namespace offload
