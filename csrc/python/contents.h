#pragma once

#include <pybind11/pybind11.h>

namespace offload {

// The keys and items of these dicts, lists, sets and deques, in one list, each container's followed by
// itself.
pybind11::list flatten_contents(const pybind11::list& containers);

// Whether `flatten_contents` would give the very objects in `flat` again. It runs no Python code for a dict
// or a list. Every recomputed call asks this of a layer's thousands of attributes, which is why it is here.
bool has_contents(const pybind11::list& containers, const pybind11::list& flat);

}  // namespace offload
