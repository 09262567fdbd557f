// The CUDA driver API's calls for memory and copies.
#include "context.h"
#include "memory.h"

using namespace standin;

namespace {

Memory& memory() { return Memory::instance(); }

void* pointer(CUdeviceptr address) { return reinterpret_cast<void*>(address); }

Region device_region(CUdeviceptr address) {
  const auto region = memory().find(pointer(address));
  require(region && region->kind == Kind::kDevice, CUDA_ERROR_INVALID_VALUE);
  return *region;
}

}  // namespace

CUresult cuMemAlloc(CUdeviceptr* address, size_t size) {
  return in_context([&](Context& context) {
    *address = reinterpret_cast<CUdeviceptr>(memory().allocate_device(context.device, size));
  });
}

CUresult cuMemFree(CUdeviceptr address) {
  return in_context([&](Context&) { memory().free(pointer(address), Kind::kDevice); });
}

CUresult cuMemHostAlloc(void** start, size_t size, unsigned) {
  return in_context([&](Context& context) { *start = memory().allocate_pinned(context.device, size); });
}

CUresult cuMemFreeHost(void* start) {
  return in_context([&](Context&) { memory().free(start, Kind::kPinnedByAllocation); });
}

CUresult cuMemHostRegister(void* start, size_t size, unsigned) {
  return in_context([&](Context& context) { memory().register_host(context.device, start, size); });
}

CUresult cuMemHostUnregister(void* start) {
  return in_context([&](Context&) { memory().unregister_host(start); });
}

CUresult cuMemGetAddressRange(CUdeviceptr* start, size_t* size, CUdeviceptr address) {
  return in_context([&](Context&) {
    const Region region = device_region(address);
    if (start) *start = reinterpret_cast<CUdeviceptr>(region.start);
    if (size) *size = region.size;
  });
}

CUresult cuPointerGetAttribute(void* value, CUpointer_attribute attribute, CUdeviceptr address) {
  return status_of([&] {
    const auto region = memory().find(pointer(address));
    require(region.has_value(), CUDA_ERROR_INVALID_VALUE);
    switch (attribute) {
      case CU_POINTER_ATTRIBUTE_CONTEXT:
        *static_cast<CUcontext*>(value) = Context::of_device(region->device).handle();
        break;
      case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL:
        *static_cast<int*>(value) = region->device;
        break;
      case CU_POINTER_ATTRIBUTE_DEVICE_POINTER:
        *static_cast<CUdeviceptr*>(value) = address;
        break;
      case CU_POINTER_ATTRIBUTE_MEMORY_TYPE:
        *static_cast<int*>(value) = region->kind == Kind::kDevice ? CU_MEMORYTYPE_DEVICE : CU_MEMORYTYPE_HOST;
        break;
      default:
        throw Failure{CUDA_ERROR_NOT_SUPPORTED};
    }
  });
}

// Unlike the call for one attribute, this one accepts ordinary host memory.
CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute* attributes, void** values,
                                CUdeviceptr address) {
  for (unsigned i = 0; i < count; ++i) {
    if (attributes[i] == CU_POINTER_ATTRIBUTE_MEMORY_TYPE) *static_cast<int*>(values[i]) = 0;
    cuPointerGetAttribute(values[i], attributes[i], address);
  }
  return CUDA_SUCCESS;
}

CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream stream) {
  return in_context(
      [&](Context& context) { enqueue_copy(context.stream(stream), pointer(to), pointer(from), size); });
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void* from, size_t size, CUstream stream) {
  return in_context([&](Context& context) {
    if (size > 0) device_region(to);
    ++context.copies;
    enqueue_copy(context.stream(stream), pointer(to), from, size);
  });
}

CUresult cuMemcpyDtoHAsync(void* to, CUdeviceptr from, size_t size, CUstream stream) {
  return in_context([&](Context& context) {
    if (size > 0) device_region(from);
    ++context.copies;
    enqueue_copy(context.stream(stream), to, pointer(from), size);
  });
}

CUresult cuMemcpyBatchAsync(CUdeviceptr* to, CUdeviceptr* from, size_t* sizes, size_t count,
                            CUmemcpyAttributes*, size_t*, size_t, CUstream stream) {
  return in_context([&](Context& context) {
    for (size_t i = 0; i < count; ++i) {
      enqueue_copy(context.stream(stream), pointer(to[i]), pointer(from[i]), sizes[i]);
    }
  });
}
