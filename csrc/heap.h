#pragma once

#include <cstddef>

namespace offload::heap {

// glibc keeps freed blocks resident and seldom reuses aligned ones, so freeing a tensor lowers nothing
// by itself. Allocators such as tcmalloc reuse them at once; under those, these functions do nothing.
bool hoards_freed_memory();

// Hands back the whole pages inside a block that is about to be freed. Their contents are lost.
void discard(std::byte* data, size_t length);

// Counts bytes moved, and now and then hands back the pages of everything else that was freed meanwhile.
void trim_after(size_t bytes_moved);

}  // namespace offload::heap
