#include "cuda/driver.h"

#include <dlfcn.h>

#include <cerrno>
#include <string>

#include "io/error.h"

namespace offload::cuda {
namespace {

constexpr unsigned kPinForAllContexts = 0x1;
constexpr unsigned kEventBlockingSync = 0x1, kEventDisableTiming = 0x2;
constexpr unsigned kStreamNonBlocking = 0x1;
constexpr int kCaptureModeRelaxed = 2;
constexpr int kNotReady = 600, kCaptureUnderway = 900;

void* find_optional_symbol(const char* name) {
  static void* const library = [] {
    void* handle = dlopen("libcuda.so.1", RTLD_NOW);
    if (!handle) throw IoError(ENODEV, std::string("the CUDA driver cannot be loaded: ") + dlerror());
    return handle;
  }();
  return dlsym(library, name);
}

void* find_symbol(const char* name) {
  void* symbol = find_optional_symbol(name);
  if (!symbol) throw IoError(ENOSYS, std::string("the CUDA driver lacks ") + name);
  return symbol;
}

std::string describe(int status) {
  const char* text = nullptr;
  reinterpret_cast<int (*)(int, const char**)>(find_symbol("cuGetErrorString"))(status, &text);
  return text ? text : "CUDA error " + std::to_string(status);
}

void check(const char* function, int status) {
  if (status != 0) throw IoError(EIO, std::string(function) + ": " + describe(status));
}

template <class... Args>
class Function {
 public:
  explicit Function(const char* name)
      : name_(name), call_(reinterpret_cast<int (*)(Args...)>(find_symbol(name))) {}

  void operator()(Args... args) const { check(name_, call_(args...)); }

  // For queries, to which "not ready" is an answer.
  bool is_ready(Args... args) const {
    const int status = call_(args...);
    if (status != kNotReady) check(name_, status);
    return status == 0;
  }

  // For destructors, which may run after the driver has shut down.
  bool attempt(Args... args) const noexcept { return call_(args...) == 0; }

 private:
  const char* name_;
  int (*call_)(Args...);
};

struct Driver {
  Function<unsigned> init{"cuInit"};
  Function<int*, int> get_device{"cuDeviceGet"};
  Function<void**, int> retain_context{"cuDevicePrimaryCtxRetain"};
  Function<int> release_context{"cuDevicePrimaryCtxRelease_v2"};
  Function<void*> push_context{"cuCtxPushCurrent_v2"};
  Function<void**> pop_context{"cuCtxPopCurrent_v2"};
  Function<> synchronize{"cuCtxSynchronize"};
  Function<void*, size_t, unsigned> pin{"cuMemHostRegister_v2"};
  Function<void*> unpin{"cuMemHostUnregister"};
  Function<void*, DeviceAddress, size_t, Stream> download{"cuMemcpyDtoHAsync_v2"};
  Function<DeviceAddress, const void*, size_t, Stream> upload{"cuMemcpyHtoDAsync_v2"};
  Function<Stream*, unsigned> create_stream{"cuStreamCreate"};
  Function<void**, unsigned> create_event{"cuEventCreate"};
  Function<void*, Stream> record_event{"cuEventRecord"};
  Function<void*> query_event{"cuEventQuery"};
  Function<void*> wait_for_event{"cuEventSynchronize"};
  Function<void*> destroy_event{"cuEventDestroy_v2"};
};

const Driver& driver() {
  static const Driver instance;
  return instance;
}

// While any thread captures a CUDA graph, a wait on another thread fails and spoils the capture, unless that
// thread has opted out. The setting lasts for the life of the thread.
void ignore_captures_on_other_threads() {
  static const auto exchange_mode =
      reinterpret_cast<int (*)(int*)>(find_optional_symbol("cuThreadExchangeStreamCaptureMode"));
  int mode = kCaptureModeRelaxed;
  if (exchange_mode) exchange_mode(&mode);
}

}  // namespace

// If the context cannot be made current, the call inside the scope fails and says so.
class Context::Scope {
 public:
  explicit Scope(const Context& context) : pushed_(driver().push_context.attempt(context.handle_)) {}
  ~Scope() {
    void* popped;
    if (pushed_) driver().pop_context.attempt(&popped);
  }

 private:
  bool pushed_;
};

Context::Context(int device_index) {
  driver().init(0);
  driver().get_device(&device_, device_index);
  driver().retain_context(&handle_, device_);
}

Context::~Context() { driver().release_context.attempt(device_); }

Stream Context::create_stream() const {
  Scope scope(*this);
  Stream stream;
  driver().create_stream(&stream, kStreamNonBlocking);
  return stream;
}

void Context::synchronize() const {
  Scope scope(*this);
  ignore_captures_on_other_threads();
  driver().synchronize();
}

void Context::pin(void* memory, size_t length) const {
  Scope scope(*this);
  driver().pin(memory, length, kPinForAllContexts);
}

void Context::unpin(void* memory) const noexcept {
  Scope scope(*this);
  driver().unpin.attempt(memory);
}

void Context::enqueue_download(void* destination, DeviceAddress source, size_t length, Stream stream) const {
  Scope scope(*this);
  driver().download(destination, source, length, stream);
}

void Context::enqueue_upload(DeviceAddress destination, const void* source, size_t length,
                             Stream stream) const {
  Scope scope(*this);
  driver().upload(destination, source, length, stream);
}

Event::Event(std::shared_ptr<const Context> context) : context_(std::move(context)) {
  Context::Scope scope(*context_);
  driver().create_event(&handle_, kEventBlockingSync | kEventDisableTiming);
}

Event::~Event() {
  Context::Scope scope(*context_);
  driver().destroy_event.attempt(handle_);
}

void Event::record(Stream stream) {
  Context::Scope scope(*context_);
  driver().record_event(handle_, stream);
}

bool Event::record_all_streams() {
  static const auto record =
      reinterpret_cast<int (*)(void*, void*)>(find_optional_symbol("cuCtxRecordEvent"));
  if (!record) return false;
  Context::Scope scope(*context_);
  const int status = record(context_->handle_, handle_);
  if (status == kCaptureUnderway) check("cuCtxRecordEvent", status);  // Synchronising would fail as well.
  return status == 0;
}

bool Event::is_reached() const {
  Context::Scope scope(*context_);
  ignore_captures_on_other_threads();
  return driver().query_event.is_ready(handle_);
}

void Event::wait() const {
  Context::Scope scope(*context_);
  ignore_captures_on_other_threads();
  driver().wait_for_event(handle_);
}

}  // namespace offload::cuda
