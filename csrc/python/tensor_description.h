#pragma once

#include <pybind11/pybind11.h>

#include <optional>

#include "python/dlpack.h"

namespace offload {

// Of a torch tensor, with no operator run. Sparse, nested and meta tensors have none.
std::optional<dlpack::Tensor> describe(pybind11::handle tensor);

// The function `packed_geometry`, which gives a tensor's shape and then its strides as the bytes of 64-bit
// integers. It gives None for a subclass, and for what can't be described.
pybind11::object make_packed_geometry();

}  // namespace offload
