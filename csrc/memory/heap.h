#pragma once

#include <cstddef>

namespace offload::heap {

// glibc keeps freed blocks resident and seldom reuses aligned ones, so freeing a tensor lowers nothing
// by itself. Allocators such as tcmalloc reuse them at once; under those, these functions do nothing.
bool hoards_freed_memory();

// Hands the pages of all freed blocks back to the system.
void trim();

// Trims if freed blocks are about to raise the process's peak. Call it as bytes are moved.
void trim_if_grown(size_t bytes_moved);

}  // namespace offload::heap
