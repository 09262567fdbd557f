// Transfers whose chunks a Python function moves, for kvikio and DALI. They share the queues, their
// priorities and the rate cap with native transfers.
#pragma once

#include <pybind11/pybind11.h>

#include "cuda/barrier.h"
#include "io/transfer.h"

namespace offload {

// A worker calls `move_chunk(index)`, which returns None, or an errno and a message. The caller keeps the
// function alive until the transfer is done. Calls follow `after`, which is null for host memory.
std::shared_ptr<Transfer> make_callback_transfer(std::shared_ptr<Layout> layout,
                                                 Transfer::Direction direction, pybind11::handle move_chunk,
                                                 std::shared_ptr<const cuda::Barrier> after);

// Waits for the running calls, and makes later ones fail. A thread that asks for the GIL while the
// interpreter is finalizing would abort the process. Call it without the GIL.
void stop_callbacks();

}  // namespace offload
