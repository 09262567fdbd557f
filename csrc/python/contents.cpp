#include "python/contents.h"

namespace py = pybind11;

namespace offload {
namespace {

constexpr Py_ssize_t kPrefetched = 24;

// Stops, and returns false, as soon as `visit` does.
template <typename Visit>
bool visit_all(const py::list& containers, Visit visit) {
  for (Py_ssize_t index = 0; index < PyList_GET_SIZE(containers.ptr()); ++index) {
    PyObject* container = PyList_GET_ITEM(containers.ptr(), index);
    // They lie all over the heap, so the time goes into waiting for memory.
    if (index + kPrefetched < PyList_GET_SIZE(containers.ptr())) {
      __builtin_prefetch(PyList_GET_ITEM(containers.ptr(), index + kPrefetched));
    }
    if (PyDict_Check(container)) {
      PyObject *key, *value;
      for (Py_ssize_t place = 0;
           PyDict_GET_SIZE(container) && PyDict_Next(container, &place, &key, &value);) {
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
    if (!visit(container)) return false;
  }
  return true;
}

}  // namespace

py::list flatten_contents(const py::list& containers) {
  py::list flat;
  visit_all(containers, [&](PyObject* item) {
    flat.append(py::handle(item));
    return true;
  });
  return flat;
}

bool has_contents(const py::list& containers, const py::list& flat) {
  const Py_ssize_t count = PyList_GET_SIZE(flat.ptr());
  Py_ssize_t next = 0;
  const auto is_next = [&](PyObject* item) {
    return next < count && PyList_GET_ITEM(flat.ptr(), next++) == item;
  };
  return visit_all(containers, is_next) && next == count;
}

}  // namespace offload
