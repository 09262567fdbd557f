#pragma once

#include <cstddef>

namespace offload::heap {

// glibc keeps freed blocks resident and seldom reuses aligned ones, so freeing a tensor lowers nothing
// by itself. Allocators such as tcmalloc reuse them at once.
bool hoards_freed_memory();

// The process's resident set, or 0 if it can't be read.
size_t resident_bytes();

// What malloc has handed out and not got back. Where it doesn't say, the resident set.
size_t allocated_bytes();

// Hands the pages of all freed blocks back to the system.
void trim();

// Trims if blocks that won't be reused are about to raise the peak. Call it as bytes are moved.
void trim_if_grown(size_t bytes_moved);

}  // namespace offload::heap
