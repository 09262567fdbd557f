#include "python/tensor_description.h"

#include <algorithm>

namespace py = pybind11;

namespace offload {
namespace {

struct Torch {
  PyTypeObject* tensor_type;
  const dlpack::ExchangeApi* api;
};

// Torch is imported by the time anybody has a tensor, and its types live as long as the process.
Torch find_torch() {
  const py::object tensor_type = py::module_::import("torch").attr("Tensor");
  const py::capsule capsule = tensor_type.attr("__dlpack_c_exchange_api__");
  const auto* api = capsule.get_pointer<const dlpack::ExchangeApi>();
  if (api->major_version != dlpack::kMajorVersion || !api->describe) {
    throw std::runtime_error("this torch has a version of DLPack that offload doesn't know");
  }
  return {reinterpret_cast<PyTypeObject*>(tensor_type.ptr()), api};
}

const Torch& torch() {
  static Torch found{};  // The GIL guards it. A guard of its own could deadlock with that.
  if (!found.api) found = find_torch();
  return found;
}

PyObject* packed_geometry(PyObject*, PyObject* tensor) try {
  const auto described = Py_TYPE(tensor) == torch().tensor_type ? describe(tensor) : std::nullopt;
  if (!described) Py_RETURN_NONE;
  const int dimensions = described->dimensions;
  PyObject* packed = PyBytes_FromStringAndSize(nullptr, 2 * dimensions * sizeof(int64_t));
  if (!packed) return nullptr;
  auto* numbers = reinterpret_cast<int64_t*>(PyBytes_AS_STRING(packed));
  std::copy_n(described->strides, dimensions, std::copy_n(described->shape, dimensions, numbers));
  return packed;
} catch (const std::exception& error) {
  PyErr_SetString(PyExc_RuntimeError, error.what());
  return nullptr;
}

}  // namespace

std::optional<dlpack::Tensor> describe(py::handle tensor) {
  dlpack::Tensor described;
  if (torch().api->describe(tensor.ptr(), &described) == 0) return described;
  PyErr_Clear();
  return std::nullopt;
}

// Not through pybind11, whose dispatch takes longer than the function. It runs twice for each saved tensor.
py::object make_packed_geometry() {
  static PyMethodDef definition{"packed_geometry", packed_geometry, METH_O, nullptr};
  return py::reinterpret_steal<py::object>(PyCFunction_New(&definition, nullptr));
}

}  // namespace offload
