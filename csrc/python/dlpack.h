// The part of DLPack 1's binary interface that describes a tensor. Through it the extension reads torch's
// tensors without linking to torch, and so one build serves every release.
#pragma once

#include <cstdint>

namespace offload::dlpack {

constexpr uint32_t kMajorVersion = 1;
constexpr int32_t kCpu = 1;
constexpr uint8_t kBool = 6;

struct Tensor {
  void* data;
  int32_t device_type, device_index;
  int32_t dimensions;
  uint8_t type_code, bits;
  uint16_t lanes;
  const int64_t* shape;
  const int64_t* strides;  // in elements
  uint64_t byte_offset;
};

// What the capsule `__dlpack_c_exchange_api__` of a tensor's type points to.
struct ExchangeApi {
  uint32_t major_version, minor_version;
  void* older_api;
  void* unused_functions[3];
  // Returns 0, or sets a Python error. The result borrows from the Python object.
  int (*describe)(void* python_object, Tensor* result);
};

}  // namespace offload::dlpack
