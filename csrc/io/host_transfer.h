#pragma once

#include "io/transfer.h"

namespace offload {

// Writes CPU memory from where it lies. The layout's lead must be the address's offset into its page.
std::shared_ptr<Transfer> make_host_write(std::shared_ptr<Layout> layout, std::byte* source);

// Reads the whole image, padding included, into page-aligned memory.
std::shared_ptr<Transfer> make_host_read(std::shared_ptr<Layout> layout, std::byte* image);

}  // namespace offload
