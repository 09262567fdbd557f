// The runtime's stream-ordered allocator, which torch uses under `backend:cudaMallocAsync`, and a pluggable
// allocator on top of it. A freed block is reused at once, but only by the stream that freed it.
#include <cuda_runtime_api.h>

#include <algorithm>
#include <cstdint>

#include "context.h"
#include "memory.h"

using namespace standin;

namespace {

struct Pool {
  std::mutex mutex;
  std::multimap<std::pair<cudaStream_t, size_t>, void*> unused;
  std::map<cudaMemPoolAttr, uint64_t> counters;

  void count(cudaMemPoolAttr current, cudaMemPoolAttr peak, int64_t change) {
    counters[current] += change;
    counters[peak] = std::max(counters[peak], counters[current]);
  }
  void count_used(int64_t bytes) { count(cudaMemPoolAttrUsedMemCurrent, cudaMemPoolAttrUsedMemHigh, bytes); }
  void count_reserved(int64_t bytes) {
    count(cudaMemPoolAttrReservedMemCurrent, cudaMemPoolAttrReservedMemHigh, bytes);
  }
};

Pool& pool_of(int device) {
  static Pool* const pools = new Pool[kDeviceCount];  // Never destroyed: torch frees memory during exit.
  return pools[device];
}

Pool& pool_of(cudaMemPool_t handle) { return *reinterpret_cast<Pool*>(handle); }

}  // namespace

cudaError_t cudaDeviceGetDefaultMemPool(cudaMemPool_t* handle, int device) {
  *handle = reinterpret_cast<cudaMemPool_t>(&pool_of(device));
  return cudaSuccess;
}

cudaError_t cudaMemPoolGetAttribute(cudaMemPool_t handle, cudaMemPoolAttr attribute, void* value) {
  std::lock_guard lock(pool_of(handle).mutex);
  *static_cast<uint64_t*>(value) = pool_of(handle).counters[attribute];
  return cudaSuccess;
}

// Setting a peak resets it. The other attributes change nothing here.
cudaError_t cudaMemPoolSetAttribute(cudaMemPool_t handle, cudaMemPoolAttr attribute, void*) {
  Pool& pool = pool_of(handle);
  std::lock_guard lock(pool.mutex);
  pool.counters.erase(attribute);
  pool.count_used(0);
  pool.count_reserved(0);
  return cudaSuccess;
}

cudaError_t cudaMallocAsync(void** start, size_t size, cudaStream_t stream) {
  int device;
  cudaGetDevice(&device);
  Pool& pool = pool_of(device);
  std::lock_guard lock(pool.mutex);
  if (auto block = pool.unused.extract({stream, size})) {
    *start = block.mapped();
  } else {
    if (const cudaError_t error = cudaMalloc(start, size)) return error;
    pool.count_reserved(size);
  }
  pool.count_used(size);
  return cudaSuccess;
}

cudaError_t cudaFreeAsync(void* start, cudaStream_t stream) {
  const auto region = Memory::instance().find(start);
  if (!region) return start ? cudaErrorInvalidValue : cudaSuccess;
  Pool& pool = pool_of(region->device);
  std::lock_guard lock(pool.mutex);
  pool.unused.emplace(std::pair(stream, region->size), start);
  pool.count_used(-static_cast<int64_t>(region->size));
  return cudaSuccess;
}

// For `torch.cuda.memory.CUDAPluggableAllocator`. Like RMM's, it has no statistics and no `record_stream`.
extern "C" {

void* standin_allocate(size_t size, int, cudaStream_t stream) {
  void* start = nullptr;
  cudaMallocAsync(&start, size, stream);
  return start;
}

void standin_free(void* start, size_t, int, cudaStream_t stream) { cudaFreeAsync(start, stream); }

}  // extern "C"
