// The Python face of the extension. offload/_native.pyi documents it.
#include <pthread.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <optional>

#include "cuda/staged_transfer.h"
#include "io/checksum.h"
#include "io/error.h"
#include "io/host_transfer.h"
#include "io/io_queue.h"
#include "memory/heap.h"
#include "memory/heap_watcher.h"
#include "memory/read_buffers.h"
#include "python/callback_transfer.h"
#include "python/contents.h"
#include "python/ownership.h"
#include "python/tensor_checksum.h"
#include "python/tensor_description.h"

namespace py = pybind11;

namespace offload {
namespace {

using namespace py::literals;
using Direction = Transfer::Direction;
using WithoutGil = py::call_guard<py::gil_scoped_release>;

using Queue = Owned<IoQueue>;
using LayoutPtr = std::shared_ptr<Layout>;
using BarrierPtr = std::shared_ptr<cuda::Barrier>;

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
      .def("begin_write", [](Queue& queue) { queue->write_meter().begin(); })
      .def("end_write", [](Queue& queue, size_t bytes) { queue->write_meter().end(bytes); })
      .def("write_speed", [](Queue& queue) { return queue->write_meter().bytes_per_second(); });

  py::class_<Layout, LayoutPtr>(module, "Layout")
      .def(py::init([](const std::vector<std::tuple<Queue*, uint64_t, size_t>>& ranges, size_t lead,
                       size_t nbytes, bool checksum, size_t chunk_bytes) {
             std::vector<Extent> extents;
             for (const auto& [queue, offset, length] : ranges) {
               extents.emplace_back(queue ? queue->get().get() : nullptr, offset, length);
             }
             return std::make_shared<Layout>(extents, lead, nbytes, checksum, chunk_bytes);
           }),
           "extents"_a, "lead"_a, "nbytes"_a, "checksum"_a, "chunk_bytes"_a = kChunkBytes)
      .def_readonly("lead", &Layout::lead)
      .def_readonly("nbytes", &Layout::nbytes)
      .def_property_readonly("image_bytes", &Layout::image_bytes);

  py::class_<TransferHandle>(module, "Transfer")
      .def("start", [](TransferHandle& transfer, double max_rate) { transfer->start(max_rate); })
      .def("done", [](TransferHandle& transfer) { return transfer->done(); })
      .def(
          "wait", [](TransferHandle& transfer, double seconds) { return transfer->wait(Seconds(seconds)); },
          WithoutGil())
      .def("cancel", [](TransferHandle& transfer) { return transfer->cancel(); })
      .def("hurry", [](TransferHandle& transfer) { transfer->hurry(); })
      .def("check", [](TransferHandle& transfer) { transfer->check(); })
      .def("skipped_bytes", [](TransferHandle& transfer) { return transfer->skipped_bytes(); })
      .def("span", [](TransferHandle& transfer) {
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
      .def("recycle", &ReadBuffers::recycle)
      .def("release", &ReadBuffers::release);

  module.def("write_host", [](LayoutPtr layout, uintptr_t source, py::object holding) {
    auto write = make_host_write(std::move(layout), reinterpret_cast<std::byte*>(source));
    return std::make_unique<TransferHandle>(std::move(write), std::move(holding));
  });
  module.def("read_host", [](LayoutPtr layout, uintptr_t image, py::object holding) {
    auto read = make_host_read(std::move(layout), reinterpret_cast<std::byte*>(image));
    return std::make_unique<TransferHandle>(std::move(read), std::move(holding));
  });
  module.def("trim_heap", &heap::trim, WithoutGil());
  module.def("keep_heap_below", &heap::keep_below);
  module.def("resident_bytes", &heap::resident_bytes);
  module.def("allocated_bytes", &heap::allocated_bytes);
  module.def("heap_hoards_freed_memory", &heap::hoards_freed_memory);
}

// Pinning can take seconds.
template <class T, class... Args>
std::unique_ptr<Owned<T>> make_without_gil(Args... args) {
  py::gil_scoped_release unlocked;
  return std::make_unique<Owned<T>>(std::make_shared<T>(args...));
}

template <Direction direction>
std::unique_ptr<TransferHandle> staged(Owned<Stage>& stage, LayoutPtr layout, cuda::DeviceAddress address,
                                       BarrierPtr after, py::object holding) {
  auto transfer = make_staged_transfer(stage.get(), std::move(layout), direction, address, after);
  return std::make_unique<TransferHandle>(std::move(transfer), std::move(holding));
}

template <Direction direction>
std::unique_ptr<TransferHandle> ram_copy(Owned<Stage>& stage, Queue& queue, cuda::DeviceAddress address,
                                         uintptr_t ram, size_t nbytes, BarrierPtr after, py::object holding) {
  auto transfer = make_ram_copy(stage.get(), queue.get().get(), direction, address,
                                reinterpret_cast<std::byte*>(ram), nbytes, after);
  return std::make_unique<TransferHandle>(std::move(transfer), std::move(holding));
}

void bind_stage(py::module_& module) {
  py::class_<cuda::Barrier, BarrierPtr>(module, "Barrier")
      .def(py::init([](int gpu, const std::vector<cuda::Stream>& streams, std::optional<double> patience) {
        return std::make_shared<cuda::Barrier>(gpu, streams,
                                               patience ? std::optional(Seconds(*patience)) : std::nullopt);
      }));

  using Ram = Owned<PinnedMemory>;
  py::class_<Ram>(module, "PinnedMemory")
      .def(py::init(&make_without_gil<PinnedMemory, size_t>))
      .def(
          "pin", [](Ram& ram, int gpu) { return ram->pin(std::make_shared<cuda::Context>(gpu)); },
          WithoutGil())
      .def_property_readonly("address", [](Ram& ram) { return reinterpret_cast<uintptr_t>(ram->data()); });

  py::class_<Owned<Stage>>(module, "Stage")
      .def(py::init(&make_without_gil<Stage, int, size_t, cuda::Stream, cuda::Stream>))
      .def_property_readonly("pinning_error", [](Owned<Stage>& stage) { return stage->pool.pinning_error(); })
      .def("write", staged<Direction::kWrite>)
      .def("read", staged<Direction::kRead>)
      .def("copy_to_ram", ram_copy<Direction::kWrite>)
      .def("copy_from_ram", ram_copy<Direction::kRead>);

  // The stream lasts as long as the process, and so must its context.
  module.def("create_stream", [](int gpu) { return (new cuda::Context(gpu))->create_stream(); });
}

void bind_callbacks(py::module_& module) {
  module.def("callback_transfer", [](LayoutPtr layout, bool write, py::object move_chunk, BarrierPtr after) {
    const Direction direction = write ? Direction::kWrite : Direction::kRead;
    auto transfer = make_callback_transfer(std::move(layout), direction, move_chunk, after);
    return std::make_unique<TransferHandle>(std::move(transfer), std::move(move_chunk));
  });
  module.def("stop_callbacks", &stop_callbacks, WithoutGil());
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
  module.def("flatten_contents", &flatten_contents);
  module.def("has_contents", &has_contents);
  module.def("dict_clock", &dict_clock);
  module.def("checksum_at", &checksum_at);
  module.def("add_checksums", &add_checksums);
  module.def("have_same_bytes", &have_same_bytes);
  module.attr("packed_geometry") = make_packed_geometry();
  module.def("has_hardware_crc32c", has_hardware_crc32c);
  bind_queue(module);
  bind_host(module);
  bind_stage(module);
  bind_callbacks(module);
}
