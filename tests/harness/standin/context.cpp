#include "context.h"

#include <unistd.h>

#include <cstdint>

namespace standin {
namespace {

// A plain array, because torch still calls CUDA after a thread's destructors have run.
constexpr int kMaxStackDepth = 64;
thread_local Context* stack[kMaxStackDepth];
thread_local int stack_depth = 0;

// Like the real driver, the stand-in does not survive a fork: the child has none of its threads.
void require_same_process() {
  static const pid_t first_user = getpid();
  require(getpid() == first_user, CUDA_ERROR_NOT_INITIALIZED);
}

}  // namespace

Context::Context(int device)
    : device(device),
      all_streams(device, /*blocking=*/false),
      default_stream_(device, /*blocking=*/true),
      streams_{&default_stream_} {}

Context& Context::of_device(int device) {
  // Never destroyed: stream threads outlive main().
  static Context* const contexts = new Context[kDeviceCount]{Context(0), Context(1)};
  require(0 <= device && device < kDeviceCount, CUDA_ERROR_INVALID_DEVICE);
  return contexts[device];
}

Context& Context::of_handle(CUcontext handle) {
  for (int device = 0; device < kDeviceCount; ++device) {
    if (of_device(device).handle() == handle) return of_device(device);
  }
  throw Failure{CUDA_ERROR_INVALID_CONTEXT};
}

Stream& Context::create_stream(bool blocking) {
  std::lock_guard lock(mutex_);
  return *streams_.emplace_back(new Stream(device, blocking));
}

Stream& Context::stream(CUstream handle) {
  const bool is_default = !handle || handle == CU_STREAM_LEGACY || handle == CU_STREAM_PER_THREAD;
  return is_default ? default_stream_ : *reinterpret_cast<Stream*>(handle);
}

std::vector<Stream*> Context::streams() {
  std::lock_guard lock(mutex_);
  return streams_;
}

std::vector<Completion> Context::queued_work() {
  std::vector<Completion> work;
  for (Stream* stream : streams()) {
    if (Completion last = stream->last(); !is_reached(last)) work.push_back(std::move(last));
  }
  return work;
}

void Context::drain() {
  for (const Completion& work : queued_work()) wait_for(work);
}

void Context::reset_brakes() {
  side_brake.reset();
  for (Stream* stream : streams()) stream->brake.reset();
}

Completion enqueue(Stream& stream, Work work, Completion after) {
  Context& context = Context::of_device(stream.device);
  Stream::Task task{{std::move(after), stream.brake.gate()}, stream.brake.delay(), std::move(work), {}};

  std::lock_guard lock(context.mutex_);
  if (&stream == &context.default_stream_) {
    for (Stream* other : context.streams_) {
      if (other->blocking) task.prerequisites.push_back(other->last());
    }
  } else {
    if (stream.blocking) task.prerequisites.push_back(context.default_stream_.last());
    task.prerequisites.push_back(context.side_brake.gate());
    task.delay += context.side_brake.delay();
  }
  return stream.push(std::move(task));
}

void drain_all_devices() {
  for (int device = 0; device < kDeviceCount; ++device) Context::of_device(device).drain();
}

void require_no_assert(int device) { require(!Context::of_device(device).asserted, CUDA_ERROR_ASSERT); }

Context* current_context_or_null() { return stack_depth > 0 ? stack[stack_depth - 1] : nullptr; }

Context& current_context() {
  require_same_process();
  require(stack_depth > 0, CUDA_ERROR_INVALID_CONTEXT);
  return *stack[stack_depth - 1];
}

void push_context(Context& context) {
  require(stack_depth < kMaxStackDepth, CUDA_ERROR_OUT_OF_MEMORY);
  context.active = true;
  stack[stack_depth++] = &context;
}

Context& pop_context() {
  require(stack_depth > 0, CUDA_ERROR_INVALID_CONTEXT);
  return *stack[--stack_depth];
}

}  // namespace standin
