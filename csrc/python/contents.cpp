#include "python/contents.h"

namespace py = pybind11;

namespace offload {
namespace {

constexpr Py_ssize_t kPrefetched = 24;

// Python 3.13 changes an object's attributes without stamping its dict, and 3.14 has no stamps.
#if PY_VERSION_HEX < 0x030D0000
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"
uint64_t last_change_of(PyObject* dict) { return reinterpret_cast<PyDictObject*>(dict)->ma_version_tag; }
#pragma GCC diagnostic pop
#else
uint64_t last_change_of(PyObject*) { return 0; }
#endif

// Visits the keys and items, and then the container. Stops, and returns false, as soon as `visit` does.
template <typename Visit>
bool visit_contents(PyObject* container, Visit visit) {
  if (PyDict_Check(container)) {
    PyObject *key, *value;
    for (Py_ssize_t place = 0; PyDict_GET_SIZE(container) && PyDict_Next(container, &place, &key, &value);) {
      if (!visit(key) || !visit(value)) return false;
    }
  } else if (PyList_Check(container)) {
    for (Py_ssize_t place = 0; place < PyList_GET_SIZE(container); ++place) {
      if (!visit(PyList_GET_ITEM(container, place))) return false;
    }
  } else if (!PyAnySet_Check(container) || PySet_GET_SIZE(container)) {
    for (py::handle item : py::handle(container)) {
      if (!visit(item.ptr())) return false;
    }
  }
  return visit(container);
}

}  // namespace

py::list flatten_contents(const py::list& containers) {
  py::list flat;
  for (py::handle container : containers) {
    visit_contents(container.ptr(), [&](PyObject* item) {
      flat.append(py::handle(item));
      return true;
    });
  }
  return flat;
}

uint64_t dict_clock() { return last_change_of(py::dict().ptr()); }

bool has_contents(const py::list& containers, const py::list& flat, uint64_t since) {
  const Py_ssize_t count = PyList_GET_SIZE(flat.ptr());
  Py_ssize_t next = 0;
  const auto is_next = [&](PyObject* item) {
    return next < count && PyList_GET_ITEM(flat.ptr(), next++) == item;
  };
  for (Py_ssize_t index = 0; index < PyList_GET_SIZE(containers.ptr()); ++index) {
    // They lie all over the heap, so the time goes into waiting for memory.
    if (index + kPrefetched < PyList_GET_SIZE(containers.ptr())) {
      __builtin_prefetch(PyList_GET_ITEM(containers.ptr(), index + kPrefetched));
    }
    PyObject* container = PyList_GET_ITEM(containers.ptr(), index);
    if (PyDict_Check(container) && last_change_of(container) < since) {
      next += 2 * PyDict_GET_SIZE(container) + 1;
    } else if (!visit_contents(container, is_next)) {
      return false;
    }
  }
  return next == count;
}

}  // namespace offload
