// What the Python side of the harness calls. A stream is named by its device and its handle.
#include <thread>

#include "context.h"
#include "memory.h"

using namespace standin;

namespace {

Stream& stream_of(int device, CUstream handle) { return Context::of_device(device).stream(handle); }

}  // namespace

extern "C" {

void standin_launch(int device, CUstream stream, void (*kernel)(long), long argument) {
  enqueue(stream_of(device, stream), [=] { kernel(argument); });
}

void standin_assert(int device) { Context::of_device(device).asserted = true; }

bool standin_has_asserted(int device) { return Context::of_device(device).asserted; }

void standin_occupy(int device, CUstream stream, double seconds) {
  enqueue(stream_of(device, stream), [=] { std::this_thread::sleep_for(Seconds(seconds)); });
}

void* standin_shadow(const void* address) { return Memory::instance().contents(address, 0); }

Brake* standin_stream_brake(int device, CUstream stream) { return &stream_of(device, stream).brake; }

Brake* standin_side_brake(int device) { return &Context::of_device(device).side_brake; }

void standin_slow_down(Brake* brake, double seconds) { brake->slow_down(Seconds(seconds)); }

void standin_hold(Brake* brake) { brake->hold(); }

void standin_release(Brake* brake) { brake->release(); }

void standin_fail_registration(bool fails) { Memory::instance().registration_fails = fails; }

void standin_limit_memory(size_t bytes) { Memory::instance().device_limit = bytes; }

size_t standin_registered_bytes() { return Memory::instance().total(Kind::kPinnedByRegistration); }

long standin_synchronizations(int device) { return Context::of_device(device).synchronizations; }

long standin_copies(int device) { return Context::of_device(device).copies; }

void standin_capture(bool on) { capturing = on; }

void standin_record_contexts(bool on) { records_contexts = on; }

void standin_reset() {
  standin_record_contexts(true);
  standin_capture(false);
  standin_fail_registration(false);
  standin_limit_memory(kDeviceCapacity);
  for (int device = 0; device < kDeviceCount; ++device) Context::of_device(device).reset_brakes();
  drain_all_devices();
  for (int device = 0; device < kDeviceCount; ++device) {
    Context::of_device(device).synchronizations = 0;
    Context::of_device(device).asserted = false;
  }
}

}  // extern "C"
