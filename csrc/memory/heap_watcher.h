#pragma once

#include <cstddef>

namespace offload::heap {

// For the next `seconds`, a thread trims the heap whenever freed blocks push the resident set over `ceiling`.
// Hooks alone can't: many operators may allocate between two of them, and an evaluation has none.
// Each call replaces the last. Returns whether the thread has trimmed since then.
bool keep_below(size_t ceiling, double seconds);

}  // namespace offload::heap
