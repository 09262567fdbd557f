// The part of the CUDA runtime API that torch uses. Preloading puts it ahead of the real libcudart.
#include <cuda_runtime_api.h>
#include <dlfcn.h>

#include <cstdlib>
#include <cstring>
#include <string>
#include <utility>

#include "context.h"
#include "memory.h"

using namespace standin;

namespace {

constexpr cudaError_t kRealKernelError = cudaErrorNoKernelImageForDevice;

thread_local cudaError_t last_error = cudaSuccess;

// The two APIs give the same numbers to the same errors.
cudaError_t report(CUresult status) {
  const auto error = static_cast<cudaError_t>(status);
  if (error != cudaSuccess && error != cudaErrorNotReady) last_error = error;
  return error;
}

// The runtime binds the first device's primary context to a thread that has none.
void bind_context() {
  if (!current_context_or_null()) push_context(Context::of_device(0));
}

template <typename... Parameters, typename... Arguments>
cudaError_t via_driver(CUresult (*function)(Parameters...), Arguments... arguments) {
  bind_context();
  return report(function(arguments...));
}

template <typename Body>
cudaError_t in_bound_context(Body body) {
  bind_context();
  return report(in_context(body));
}

template <typename Value>
cudaError_t answer(Value* destination, Value value) {
  *destination = value;
  return cudaSuccess;
}

CUdeviceptr address(const void* pointer) { return reinterpret_cast<CUdeviceptr>(pointer); }

CUresult unsupported_driver_call() { return CUDA_ERROR_NOT_SUPPORTED; }

}  // namespace

// Errors and versions

cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }

cudaError_t cudaPeekAtLastError() { return last_error; }

const char* cudaGetErrorString(cudaError_t error) {
  const char* text = "the CUDA stand-in can't run a real kernel; see tests/harness/standin/kernels.py";
  if (error != kRealKernelError) cuGetErrorString(static_cast<CUresult>(error), &text);
  return text;
}

cudaError_t cudaDriverGetVersion(int* version) { return answer(version, kDriverVersion); }

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned, unsigned long long,
                                             cudaDriverEntryPointQueryResult* result) {
  *function = dlsym(RTLD_DEFAULT, (std::string(name) + "_v2").c_str());
  if (!*function) *function = dlsym(RTLD_DEFAULT, name);
  // Torch looks up many functions that it never calls, and insists on finding them all.
  if (!*function) *function = reinterpret_cast<void*>(unsupported_driver_call);
  return result ? answer(result, cudaDriverEntryPointSuccess) : cudaSuccess;
}

// Devices

cudaError_t cudaGetDeviceCount(int* count) { return answer(count, kDeviceCount); }

cudaError_t cudaGetDevice(int* device) {
  const Context* context = current_context_or_null();
  return answer(device, context ? context->device : 0);
}

cudaError_t cudaSetDevice(int device) {
  return report(status_of([&] { cuCtxSetCurrent(Context::of_device(device).handle()); }));
}

cudaError_t cudaDeviceSynchronize() { return via_driver(cuCtxSynchronize); }

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr, int) { return answer(value, 0); }

cudaError_t cudaDeviceCanAccessPeer(int* can_access, int, int) { return answer(can_access, 0); }

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int) {
  *properties = {};
  std::strcpy(properties->name, kDeviceName);
  properties->major = kComputeCapability;
  properties->integrated = std::getenv("STANDIN_INTEGRATED") != nullptr;
  properties->totalGlobalMem = kDeviceCapacity;
  properties->multiProcessorCount = 1;
  properties->warpSize = 32;
  properties->maxThreadsPerBlock = 1024;
  properties->maxThreadsPerMultiProcessor = 2048;
  return cudaSuccess;
}

// Streams

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  return answer(greatest, kGreatestPriority);
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned flags, int) {
  return via_driver(cuStreamCreate, stream, flags);
}

cudaError_t cudaStreamGetPriority(cudaStream_t, int* priority) { return answer(priority, 0); }

cudaError_t cudaStreamQuery(cudaStream_t stream) { return via_driver(cuStreamQuery, stream); }

cudaError_t cudaStreamSynchronize(cudaStream_t stream) { return via_driver(cuStreamSynchronize, stream); }

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags) {
  return via_driver(cuStreamWaitEvent, stream, event, flags);
}

cudaError_t cudaStreamIsCapturing(cudaStream_t, cudaStreamCaptureStatus* status) {
  return answer(status, capturing ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone);
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t, cudaStreamCaptureStatus* status, unsigned long long*,
                                     cudaGraph_t*, const cudaGraphNode_t**, const cudaGraphEdgeData**,
                                     size_t*) {
  return answer(status, cudaStreamCaptureStatusNone);
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode*) { return cudaSuccess; }

// Events

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags) {
  return via_driver(cuEventCreate, event, flags);
}

cudaError_t cudaEventDestroy(cudaEvent_t event) { return via_driver(cuEventDestroy, event); }

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  return via_driver(cuEventRecord, event, stream);
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) {
  return via_driver(cuEventRecord, event, stream);
}

cudaError_t cudaEventQuery(cudaEvent_t event) { return via_driver(cuEventQuery, event); }

cudaError_t cudaEventSynchronize(cudaEvent_t event) { return via_driver(cuEventSynchronize, event); }

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  return via_driver(cuEventElapsedTime, milliseconds, start, end);
}

// Memory

cudaError_t cudaMalloc(void** start, size_t size) {
  return in_bound_context(
      [&](Context& context) { *start = Memory::instance().allocate_device(context.device, size); });
}

cudaError_t cudaFree(void* start) { return via_driver(cuMemFree, address(start)); }

cudaError_t cudaMemGetInfo(size_t* available, size_t* total) {
  *total = Memory::instance().device_limit;
  return in_bound_context(
      [&](Context& context) { *available = Memory::instance().available(context.device); });
}

cudaError_t cudaHostAlloc(void** start, size_t size, unsigned flags) {
  return via_driver(cuMemHostAlloc, start, size, flags);
}

cudaError_t cudaFreeHost(void* start) { return via_driver(cuMemFreeHost, start); }

cudaError_t cudaHostRegister(void* start, size_t size, unsigned flags) {
  return via_driver(cuMemHostRegister, start, size, flags);
}

cudaError_t cudaHostUnregister(void* start) { return via_driver(cuMemHostUnregister, start); }

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* pointer) {
  *attributes = {};
  if (const auto region = Memory::instance().find(pointer)) {
    const bool on_device = region->kind == Kind::kDevice;
    attributes->type = on_device ? cudaMemoryTypeDevice : cudaMemoryTypeHost;
    attributes->device = region->device;
    attributes->devicePointer = const_cast<void*>(pointer);
    attributes->hostPointer = on_device ? nullptr : attributes->devicePointer;
  }
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t size, cudaMemcpyKind, cudaStream_t stream) {
  return via_driver(cuMemcpyAsync, address(to), address(from), size, stream);
}

cudaError_t cudaMemcpyPeerAsync(void* to, int, const void* from, int, size_t size, cudaStream_t stream) {
  return cudaMemcpyAsync(to, from, size, cudaMemcpyDefault, stream);
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t size, cudaMemcpyKind kind) {
  const cudaError_t error = cudaMemcpyAsync(to, from, size, kind, nullptr);
  return error != cudaSuccess ? error : cudaStreamSynchronize(nullptr);
}

cudaError_t cudaMemsetAsync(void* start, int value, size_t size, cudaStream_t stream) {
  return in_bound_context([&](Context& context) {
    char* contents = Memory::instance().contents(start, size);
    enqueue(context.stream(stream), [=] { std::memset(contents, value, size); });
  });
}

// A real kernel can't run here. Skipping it would leave wrong numbers behind, so launching one fails.

cudaError_t cudaLaunchKernel(const void*, dim3, dim3, void**, size_t, cudaStream_t) {
  return last_error = kRealKernelError;
}

// nvcc turns `kernel<<<...>>>()` into a call to this, and skips the launch if it fails.
extern "C" unsigned __cudaPushCallConfiguration(dim3, dim3, size_t, void*) {
  return last_error = kRealKernelError;
}
