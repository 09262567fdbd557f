#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

// The little of the CUDA driver that staging needs. It is loaded at run time, so one build serves
// machines with any CUDA version or none. Failures throw IoError.
namespace offload::cuda {

using DeviceAddress = unsigned long long;
using Stream = uintptr_t;

// A device's primary context, the one that torch uses. Every method makes it current for its own duration,
// so any thread may call them.
class Context {
 public:
  explicit Context(int device_index);
  Context(const Context&) = delete;
  ~Context();

  // It doesn't synchronise with the default stream.
  Stream create_stream() const;

  // Waits for every stream. It may spin, so it is only for where `Event::record_all_streams` is missing.
  void synchronize() const;

  void pin(void* memory, size_t length) const;
  void unpin(void* memory) const noexcept;

  void enqueue_download(void* destination, DeviceAddress source, size_t length, Stream stream) const;
  void enqueue_upload(DeviceAddress destination, const void* source, size_t length, Stream stream) const;

 private:
  friend class Event;
  class Scope;

  int device_;
  void* handle_;
};

// A point in a stream.
class Event {
 public:
  explicit Event(std::shared_ptr<const Context> context);
  Event(const Event&) = delete;
  ~Event();

  void record(Stream stream);
  // Returns false if the driver can't, as before CUDA 12.5.
  bool record_all_streams();

  // Only I/O workers may call it.
  bool is_reached() const;

  // Sleeps, without spinning, until the stream has passed the point. Only I/O workers may call it.
  void wait() const;

 private:
  std::shared_ptr<const Context> context_;
  void* handle_;
};

}  // namespace offload::cuda
