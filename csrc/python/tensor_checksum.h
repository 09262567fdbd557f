#pragma once

#include <pybind11/pybind11.h>

namespace offload {

// CRC32C of host memory. It lets go of the GIL if that is worth it.
uint32_t checksum_at(uintptr_t address, size_t length);

// For each pair of a key and a torch tensor, stores the CRC32C of the values in the order of their addresses,
// an expanded dimension's only once. Of a large tensor it takes a few values from all over, unless `in_full`.
// It runs no operator and copies nothing. Returns the pairs that it has left out: tensors that aren't
// strided, aren't on the CPU, are empty or have had their storage freed, and those of bytes, which may be
// workspaces that a kernel never filled.
pybind11::list add_checksums(const pybind11::dict& checksums, const pybind11::list& keyed_tensors,
                             bool in_full);

// Of two tensors on the CPU. Those that are laid out differently count as different.
bool have_same_bytes(pybind11::handle first, pybind11::handle second);

}  // namespace offload
