#pragma once

#include <pybind11/pybind11.h>

namespace offload {

// The keys and items of these dicts, lists, sets and deques, in one list, each container's followed by
// itself.
pybind11::list flatten_contents(const pybind11::list& containers);

// A reading of the counter with which Python up to 3.12 stamps every change to a dict. Later ones give 0.
uint64_t dict_clock();

// Whether `flatten_contents` would give the very objects in `flat` again. It runs no Python code for a dict
// or a list. Every recomputed call asks this of a layer's thousands of attributes, which is why it is here.
// `since` is the `dict_clock` from before `flat` was made. Dicts with an earlier stamp aren't read.
bool has_contents(const pybind11::list& containers, const pybind11::list& flat, uint64_t since);

}  // namespace offload
