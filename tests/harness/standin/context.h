// Each device has one context, its primary one, and each thread has a stack of current contexts.
#pragma once

#include <atomic>

#include "status.h"
#include "stream.h"

namespace standin {

constexpr int kDeviceCount = 2;
constexpr char kDeviceName[] = "CUDA stand-in";
constexpr int kComputeCapability = 9;
constexpr int kGreatestPriority = -3;
constexpr int kDriverVersion = 13000;

class Context {
 public:
  explicit Context(int device);

  static Context& of_device(int device);
  static Context& of_handle(CUcontext handle);
  CUcontext handle() { return reinterpret_cast<CUcontext>(this); }

  Stream& create_stream(bool blocking);
  // The null handle means this context's default stream. Any other may belong to any context.
  Stream& stream(CUstream handle);

  // One for each stream: all that is queued at this moment.
  std::vector<Completion> queued_work();
  void drain();
  void reset_brakes();

  const int device;
  std::atomic<bool> active{false};
  std::atomic<bool> asserted{false};  // A kernel has failed, and that is final.
  std::atomic<long> synchronizations{0};
  std::atomic<long> copies{0};
  Brake side_brake;    // Acts on every stream but the default one.
  Stream all_streams;  // Holds only markers, each of which waits for the work of all other streams.

 private:
  friend Completion enqueue(Stream& stream, Work work, Completion after);

  std::vector<Stream*> streams();

  std::mutex mutex_;
  Stream default_stream_;
  std::vector<Stream*> streams_;
};

// Whether some thread is capturing a graph in global mode, which forbids waits on every other.
inline std::atomic<bool> capturing{false};

// Whether the driver has `cuCtxRecordEvent`, as from CUDA 12.5.
inline std::atomic<bool> records_contexts{true};

// Empty `work` is a marker, which keeps its place in the queue and takes no time.
Completion enqueue(Stream& stream, Work work, Completion after = {});

void drain_all_devices();

// After a device-side assert the real driver fails every call. Here copies, waits and queries fail, but not
// the calls that destructors make, so that the process lives to report which test it was.
void require_no_assert(int device);

Context* current_context_or_null();
Context& current_context();
void push_context(Context& context);
Context& pop_context();

// Every driver call on a stream, an event or memory needs a current context. The real driver lets some
// of them pass without one, but does not promise to.
template <typename Body>
CUresult in_context(Body body) {
  return status_of([&] { body(current_context()); });
}

}  // namespace standin
