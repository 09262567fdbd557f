// The CUDA driver API's calls that only cuFile needs. It won't start unless it finds every one.
#include <cstdio>
#include <cstring>

#include "context.h"
#include "memory.h"

using namespace standin;

namespace {

CUresult finished(CUresult queued) { return queued == CUDA_SUCCESS ? cuStreamSynchronize(nullptr) : queued; }

}  // namespace

// Devices

CUresult cuDeviceGetName(char* name, int capacity, CUdevice) {
  return status_of([&] { std::snprintf(name, capacity, "%s", kDeviceName); });
}

CUresult cuDeviceGetUuid(CUuuid* uuid, CUdevice device) {
  return status_of([&] { *uuid = {{static_cast<char>(1 + device)}}; });
}

CUresult cuDeviceGetPCIBusId(char* address, int capacity, CUdevice device) {
  return status_of([&] { std::snprintf(address, capacity, "0000:%02x:00.0", 1 + device); });
}

CUresult cuDeviceCanAccessPeer(int* can_access, CUdevice, CUdevice) {
  return status_of([&] { *can_access = 0; });
}

CUresult cuCtxGetStreamPriorityRange(int* least, int* greatest) {
  if (least) *least = 0;
  if (greatest) *greatest = kGreatestPriority;
  return CUDA_SUCCESS;
}

// Memory

CUresult cuMemAllocHost(void** start, size_t size) { return cuMemHostAlloc(start, size, 0); }

// Pinned memory has the same address on the device.
CUresult cuMemHostGetDevicePointer(CUdeviceptr* on_device, void* on_host, unsigned) {
  return status_of([&] {
    require(Memory::instance().find(on_host).has_value(), CUDA_ERROR_INVALID_VALUE);
    *on_device = reinterpret_cast<CUdeviceptr>(on_host);
  });
}

CUresult cuPointerSetAttribute(const void*, CUpointer_attribute, CUdeviceptr) { return CUDA_SUCCESS; }

CUresult cuMemcpy(CUdeviceptr to, CUdeviceptr from, size_t size) {
  return finished(cuMemcpyAsync(to, from, size, nullptr));
}

CUresult cuMemcpyHtoD(CUdeviceptr to, const void* from, size_t size) {
  return finished(cuMemcpyHtoDAsync(to, from, size, nullptr));
}

CUresult cuMemcpyDtoH(void* to, CUdeviceptr from, size_t size) {
  return finished(cuMemcpyDtoHAsync(to, from, size, nullptr));
}

CUresult cuMemsetD8Async(CUdeviceptr start, unsigned char value, size_t size, CUstream stream) {
  return in_context([&](Context& context) {
    char* contents = Memory::instance().contents(reinterpret_cast<void*>(start), size);
    enqueue(context.stream(stream), [=] { std::memset(contents, value, size); });
  });
}

CUresult cuMemsetD8(CUdeviceptr start, unsigned char value, size_t size) {
  return cuMemsetD8Async(start, value, size, nullptr);
}

// It only looks these up. They are exported by their exact names, some of which cuda.h would change.

#define NOT_SUPPORTED(name)                       \
  extern "C" CUresult refuse_##name() asm(#name); \
  CUresult refuse_##name() { return CUDA_ERROR_NOT_SUPPORTED; }

NOT_SUPPORTED(cuCtxCreate_v2)
NOT_SUPPORTED(cuCtxEnablePeerAccess)
NOT_SUPPORTED(cuEventElapsedTime)
NOT_SUPPORTED(cuGetExportTable)
NOT_SUPPORTED(cuIpcCloseMemHandle)
NOT_SUPPORTED(cuIpcGetEventHandle)
NOT_SUPPORTED(cuIpcGetMemHandle)
NOT_SUPPORTED(cuIpcOpenEventHandle)
NOT_SUPPORTED(cuIpcOpenMemHandle_v2)
NOT_SUPPORTED(cuMemAllocManaged)
NOT_SUPPORTED(cuMemGetHandleForAddressRange)
NOT_SUPPORTED(cuMemcpyPeer)
NOT_SUPPORTED(cuMemcpyPeerAsync)
NOT_SUPPORTED(cuStreamWaitValue32)
NOT_SUPPORTED(cuStreamWaitValue32_v2)
NOT_SUPPORTED(cuStreamWriteValue32)
NOT_SUPPORTED(cuStreamWriteValue32_v2)
