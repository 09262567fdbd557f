// The CUDA driver API's calls for devices, contexts, streams and events. cuda.h adds the _v2 suffixes.
#include <map>

#include "context.h"

using namespace standin;

namespace {

Event& event_of(CUevent handle) {
  require(handle, CUDA_ERROR_INVALID_HANDLE);
  return *reinterpret_cast<Event*>(handle);
}

thread_local CUstreamCaptureMode capture_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;

void require_waits_allowed() {
  require(!capturing || capture_mode != CU_STREAM_CAPTURE_MODE_GLOBAL, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
}

struct Description {
  const char* name;
  const char* text;
};

Description describe(CUresult status) {
  static const std::map<CUresult, Description>& known = *new std::map<CUresult, Description>{
      {CUDA_SUCCESS, {"CUDA_SUCCESS", "no error"}},
      {CUDA_ERROR_INVALID_VALUE, {"CUDA_ERROR_INVALID_VALUE", "invalid argument"}},
      {CUDA_ERROR_OUT_OF_MEMORY, {"CUDA_ERROR_OUT_OF_MEMORY", "out of memory"}},
      {CUDA_ERROR_NOT_INITIALIZED, {"CUDA_ERROR_NOT_INITIALIZED", "initialization error"}},
      {CUDA_ERROR_INVALID_DEVICE, {"CUDA_ERROR_INVALID_DEVICE", "invalid device ordinal"}},
      {CUDA_ERROR_INVALID_CONTEXT, {"CUDA_ERROR_INVALID_CONTEXT", "invalid device context"}},
      {CUDA_ERROR_INVALID_HANDLE, {"CUDA_ERROR_INVALID_HANDLE", "invalid resource handle"}},
      {CUDA_ERROR_NOT_READY, {"CUDA_ERROR_NOT_READY", "device not ready"}},
      {CUDA_ERROR_ASSERT, {"CUDA_ERROR_ASSERT", "device-side assert triggered"}},
      {CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED,
       {"CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED", "the memory range is already mapped"}},
      {CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED,
       {"CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED", "the pointer is not a registered memory region"}},
  };
  const auto entry = known.find(status);
  return entry != known.end() ? entry->second : Description{"CUDA_ERROR_UNKNOWN", "unknown error"};
}

}  // namespace

// Devices and errors

CUresult cuInit(unsigned) { return CUDA_SUCCESS; }

CUresult cuDriverGetVersion(int* version) {
  return status_of([&] { *version = kDriverVersion; });
}

CUresult cuGetErrorName(CUresult status, const char** name) {
  return status_of([&] { *name = describe(status).name; });
}

CUresult cuGetErrorString(CUresult status, const char** text) {
  return status_of([&] { *text = describe(status).text; });
}

CUresult cuDeviceGetCount(int* count) {
  return status_of([&] { *count = kDeviceCount; });
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  return status_of([&] { *device = Context::of_device(ordinal).device; });
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice) {
  *value = attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR ? kComputeCapability : 0;
  return CUDA_SUCCESS;
}

// Contexts

CUresult cuDevicePrimaryCtxRetain(CUcontext* handle, CUdevice device) {
  return status_of([&] {
    Context::of_device(device).active = true;
    *handle = Context::of_device(device).handle();
  });
}

CUresult cuDevicePrimaryCtxRelease(CUdevice device) {
  return status_of([&] { Context::of_device(device); });
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned* flags, int* active) {
  *flags = 0;
  return status_of([&] { *active = Context::of_device(device).active; });
}

CUresult cuCtxCreate(CUcontext*, CUctxCreateParams*, unsigned, CUdevice) { return CUDA_ERROR_NOT_SUPPORTED; }

CUresult cuCtxDestroy(CUcontext) { return CUDA_ERROR_NOT_SUPPORTED; }

CUresult cuCtxPushCurrent(CUcontext handle) {
  return status_of([&] { push_context(Context::of_handle(handle)); });
}

CUresult cuCtxPopCurrent(CUcontext* handle) {
  return status_of([&] {
    Context& popped = pop_context();
    if (handle) *handle = popped.handle();
  });
}

CUresult cuCtxSetCurrent(CUcontext handle) {
  if (current_context_or_null()) pop_context();
  return handle ? cuCtxPushCurrent(handle) : CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext* handle) {
  return status_of([&] { *handle = current_context_or_null() ? current_context().handle() : nullptr; });
}

CUresult cuCtxGetDevice(CUdevice* device) {
  return in_context([&](Context& context) { *device = context.device; });
}

CUresult cuCtxSynchronize() {
  return in_context([](Context& context) {
    ++context.synchronizations;
    context.drain();
    require_no_assert(context.device);
  });
}

// Streams

CUresult cuStreamCreate(CUstream* stream, unsigned flags) {
  return in_context([&](Context& context) {
    *stream = reinterpret_cast<CUstream>(&context.create_stream(!(flags & CU_STREAM_NON_BLOCKING)));
  });
}

CUresult cuStreamCreateWithPriority(CUstream* stream, unsigned flags, int) {
  return cuStreamCreate(stream, flags);
}

CUresult cuStreamDestroy(CUstream) { return CUDA_SUCCESS; }

CUresult cuStreamQuery(CUstream stream) {
  return in_context([&](Context& context) {
    require(is_reached(context.stream(stream).last()), CUDA_ERROR_NOT_READY);
    require_no_assert(context.stream(stream).device);
  });
}

CUresult cuStreamSynchronize(CUstream stream) {
  return in_context([&](Context& context) {
    wait_for(enqueue(context.stream(stream), {}));
    require_no_assert(context.stream(stream).device);
  });
}

CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned) {
  return in_context(
      [&](Context& context) { enqueue(context.stream(stream), {}, event_of(event).recorded()); });
}

CUresult cuLaunchHostFunc(CUstream stream, CUhostFn function, void* argument) {
  return in_context([&](Context& context) { enqueue(context.stream(stream), [=] { function(argument); }); });
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  return status_of([&] { std::swap(*mode, capture_mode); });
}

// Events

CUresult cuEventCreate(CUevent* event, unsigned flags) {
  return in_context([&](Context& context) {
    *event = reinterpret_cast<CUevent>(new Event(context.device, !(flags & CU_EVENT_DISABLE_TIMING)));
  });
}

CUresult cuEventDestroy(CUevent event) {
  return in_context([&](Context&) { delete &event_of(event); });
}

CUresult cuEventRecord(CUevent event, CUstream handle) {
  return in_context([&](Context& context) {
    Stream& stream = context.stream(handle);
    require(stream.device == event_of(event).device, CUDA_ERROR_INVALID_HANDLE);
    event_of(event).record(enqueue(stream, {}));
  });
}

CUresult cuCtxRecordEvent(CUcontext handle, CUevent event) {
  return status_of([&] {
    Context& context = Context::of_handle(handle);
    require(records_contexts, CUDA_ERROR_NOT_SUPPORTED);
    require(!capturing, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
    require(context.device == event_of(event).device, CUDA_ERROR_INVALID_HANDLE);
    event_of(event).record(context.all_streams.push({context.queued_work(), {}, {}, {}}));
  });
}

CUresult cuEventQuery(CUevent event) {
  return in_context([&](Context&) {
    require(is_reached(event_of(event).recorded()), CUDA_ERROR_NOT_READY);
    require_no_assert(event_of(event).device);
  });
}

CUresult cuEventSynchronize(CUevent event) {
  return in_context([&](Context&) {
    require_waits_allowed();
    wait_for(event_of(event).recorded());
    require_no_assert(event_of(event).device);
  });
}

CUresult cuEventElapsedTime(float* milliseconds, CUevent start, CUevent end) {
  const auto time_of = [](CUevent event) {
    const Completion recorded = event_of(event).recorded();
    require(event_of(event).timed && recorded.valid(), CUDA_ERROR_INVALID_HANDLE);
    require(is_reached(recorded), CUDA_ERROR_NOT_READY);
    return recorded.get();
  };
  return in_context([&](Context&) { *milliseconds = 1000 * Seconds(time_of(end) - time_of(start)).count(); });
}
