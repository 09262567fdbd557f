// The Python face of the extension. offload/_native.pyi documents it.
#include <pthread.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "cuda/staged_transfer.h"
#include "io/checksum.h"
#include "io/error.h"
#include "io/host_transfer.h"
#include "io/io_queue.h"
#include "memory/heap.h"
#include "memory/read_buffers.h"

namespace py = pybind11;

namespace offload {
namespace {

using Direction = Transfer::Direction;
using WithoutGil = py::call_guard<py::gil_scoped_release>;

// Rises in each forked child. Unlike getpid, it costs the hooks no system call.
unsigned fork_generation = 0;

// Python's share of an object whose destructor may block. A forked child has neither the threads nor the
// CUDA context that the destructor needs, so there the object is leaked.
template <class T>
class Owned {
 public:
  explicit Owned(std::shared_ptr<T> object) : object_(std::move(object)) {}
  Owned(const Owned&) = delete;
  ~Owned() {
    if (generation_ != fork_generation) {
      new std::shared_ptr<T>(object_);
      return;
    }
    py::gil_scoped_release unlocked;
    object_.reset();
  }

  const std::shared_ptr<T>& get() const { return object_; }
  T* operator->() const { return object_.get(); }

 private:
  std::shared_ptr<T> object_;
  const unsigned generation_ = fork_generation;
};

// A transfer, and the Python objects that own its memory and extents. Dropping it cancels the transfer and
// waits for the running chunks, so a worker never touches what has been freed.
class Handle {
 public:
  Handle(std::shared_ptr<Transfer> transfer, py::object holding)
      : holding_(std::move(holding)), transfer_(std::move(transfer)) {}

  ~Handle() {
    if (generation_ != fork_generation) {
      new std::shared_ptr<Transfer>(transfer_);
      return;
    }
    transfer_->cancel();
    if (transfer_->done()) return;
    py::gil_scoped_release unlocked;
    while (!transfer_->wait(Seconds(1))) {
    }
  }

  Transfer* operator->() const { return transfer_.get(); }

 private:
  py::object holding_;
  std::shared_ptr<Transfer> transfer_;
  const unsigned generation_ = fork_generation;
};

using Queue = Owned<IoQueue>;
using LayoutPtr = std::shared_ptr<Layout>;

void raise_os_error(std::exception_ptr error) {
  try {
    std::rethrow_exception(error);
  } catch (const IoError& failure) {
    py::object directory = py::none();
    if (!failure.directory.empty()) {
      directory = py::reinterpret_steal<py::object>(PyUnicode_DecodeFSDefault(failure.directory.c_str()));
    }
    PyErr_SetObject(PyExc_OSError, py::make_tuple(failure.code, failure.what(), directory).ptr());
  }
}

void bind_queue(py::module_& module) {
  py::class_<Queue>(module, "IoQueue")
      .def(py::init([](int descriptor, const py::bytes& directory) {
        return std::make_unique<Queue>(std::make_shared<IoQueue>(File(descriptor, directory)));
      }))
      .def(py::init([] { return std::make_unique<Queue>(std::make_shared<IoQueue>()); }))
      .def(
          "allocate",
          [](Queue& queue, uint64_t offset, uint64_t length) { queue->file().allocate(offset, length); },
          WithoutGil())
      .def("write_speed", [](Queue& queue) { return queue->write_speed(); });

  py::class_<Layout, LayoutPtr>(module, "Layout")
      .def(py::init([](const std::vector<std::tuple<Queue*, uint64_t, size_t>>& ranges, size_t lead,
                       size_t nbytes, bool checksum) {
        std::vector<Extent> extents;
        for (const auto& [queue, offset, length] : ranges) {
          extents.emplace_back(queue ? queue->get().get() : nullptr, offset, length);
        }
        return std::make_shared<Layout>(extents, lead, nbytes, checksum);
      }))
      .def_readonly("lead", &Layout::lead)
      .def_readonly("nbytes", &Layout::nbytes)
      .def_property_readonly("image_bytes", &Layout::image_bytes);

  py::class_<Handle>(module, "Transfer")
      .def("start", [](Handle& transfer, double max_rate) { transfer->start(max_rate); })
      .def("done", [](Handle& transfer) { return transfer->done(); })
      .def(
          "wait", [](Handle& transfer, double seconds) { return transfer->wait(Seconds(seconds)); },
          WithoutGil())
      .def("cancel", [](Handle& transfer) { return transfer->cancel(); })
      .def("hurry", [](Handle& transfer) { transfer->hurry(); })
      .def("check", [](Handle& transfer) { transfer->check(); })
      .def("span", [](Handle& transfer) {
        const auto [began, ended] = transfer->span();
        return std::pair(Seconds(began.time_since_epoch()).count(),
                         Seconds(ended.time_since_epoch()).count());
      });
}

void bind_host(py::module_& module) {
  py::class_<ReadBuffers::Buffer>(module, "Buffer", py::buffer_protocol())
      .def_buffer([](ReadBuffers::Buffer& buffer) {
        return py::buffer_info(reinterpret_cast<uint8_t*>(buffer.data), buffer.size);
      })
      .def_property_readonly(
          "address", [](ReadBuffers::Buffer& buffer) { return reinterpret_cast<uintptr_t>(buffer.data); });

  py::class_<ReadBuffers, std::shared_ptr<ReadBuffers>>(module, "ReadBuffers")
      .def(py::init<>())
      .def("take", &ReadBuffers::take)
      .def("release", &ReadBuffers::release);

  module.def("write_host", [](LayoutPtr layout, uintptr_t source, py::object holding) {
    auto write = make_host_write(std::move(layout), reinterpret_cast<std::byte*>(source));
    return std::make_unique<Handle>(std::move(write), std::move(holding));
  });
  module.def("read_host", [](LayoutPtr layout, uintptr_t image, py::object holding) {
    auto read = make_host_read(std::move(layout), reinterpret_cast<std::byte*>(image));
    return std::make_unique<Handle>(std::move(read), std::move(holding));
  });
  module.def("trim_heap", &heap::trim, WithoutGil());
  module.def("trim_heap_if_grown", &heap::trim_if_grown, WithoutGil());
  module.def("heap_hoards_freed_memory", &heap::hoards_freed_memory);
}

// Pinning can take seconds.
template <class T, class... Args>
std::unique_ptr<Owned<T>> make_without_gil(Args... args) {
  py::gil_scoped_release unlocked;
  return std::make_unique<Owned<T>>(std::make_shared<T>(args...));
}

template <Direction direction>
std::unique_ptr<Handle> staged(Owned<Stage>& stage, LayoutPtr layout, cuda::DeviceAddress address,
                               const std::vector<cuda::Stream>& after, py::object holding,
                               Owned<PinnedMemory>* ram) {
  auto transfer = make_staged_transfer(stage.get(), std::move(layout), direction, address, after,
                                       ram ? (*ram)->data() : nullptr);
  return std::make_unique<Handle>(std::move(transfer), std::move(holding));
}

void bind_stage(py::module_& module) {
  using Ram = Owned<PinnedMemory>;
  py::class_<Ram>(module, "PinnedMemory")
      .def_property_readonly("address", [](Ram& ram) { return reinterpret_cast<uintptr_t>(ram->data()); })
      .def_property_readonly("pinning_error", [](Ram& ram) { return ram->pinning_error(); });

  using namespace py::literals;
  py::class_<Owned<Stage>>(module, "Stage")
      .def(py::init(&make_without_gil<Stage, int, size_t, cuda::Stream, cuda::Stream>))
      .def_property_readonly("pinning_error", [](Owned<Stage>& stage) { return stage->pool.pinning_error(); })
      .def("pin", [](Owned<Stage>& stage,
                     size_t size) { return make_without_gil<PinnedMemory>(size, stage->context); })
      .def("write", staged<Direction::kWrite>, "layout"_a, "source"_a, "after"_a, "holding"_a,
           "ram"_a = nullptr)
      .def("read", staged<Direction::kRead>, "layout"_a, "destination"_a, "after"_a, "holding"_a,
           "ram"_a = nullptr);
}

template <uint32_t (*crc)(const std::byte*, size_t)>
uint32_t checksum_of(std::string_view bytes) {
  return crc(reinterpret_cast<const std::byte*>(bytes.data()), bytes.size());
}

}  // namespace
}  // namespace offload

PYBIND11_MODULE(_native, module) {
  using namespace offload;
  pthread_atfork(nullptr, nullptr, [] { ++fork_generation; });
  py::register_local_exception_translator(raise_os_error);
  module.attr("PAGE") = kPage;
  module.attr("CHUNK_BYTES") = kChunkBytes;
  module.attr("WORKERS_PER_DRIVE") = IoQueue::kWorkers;
  module.def("crc32c", checksum_of<crc32c>);
  module.def("crc32c_portable", checksum_of<crc32c_portable>);
  module.def(
      "checksum_at",
      [](uintptr_t address, size_t length) { return crc32c(reinterpret_cast<std::byte*>(address), length); },
      WithoutGil());
  module.def("has_hardware_crc32c", has_hardware_crc32c);
  bind_queue(module);
  bind_host(module);
  bind_stage(module);
}
