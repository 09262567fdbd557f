// Doubles for cuFile's two stream-ordered calls, whose real versions launch kernels. Each has the real
// blocking call run when the stream gets to it. Every other cuFile call is NVIDIA's.
#include <cuda.h>
#include <cufile.h>

#include <memory>

namespace {

struct Request {
  bool is_write;
  CUfileHandle_t file;
  void* memory;
  // As in cuFile, the caller keeps these alive until the stream has passed the request.
  const size_t* size;
  const off_t* file_offset;
  const off_t* memory_offset;
  ssize_t* result;
  CUcontext context = nullptr;
};

void carry_out(void* queued) {
  const std::unique_ptr<Request> request(static_cast<Request*>(queued));
  const auto& [is_write, file, memory, size, file_offset, memory_offset, result, context] = *request;
  cuCtxSetCurrent(context);
  *result = is_write ? cuFileWrite(file, memory, *size, *file_offset, *memory_offset)
                     : cuFileRead(file, memory, *size, *file_offset, *memory_offset);
}

CUfileError_t submit(Request request, CUstream stream) {
  cuCtxGetCurrent(&request.context);
  auto* queued = new Request(request);
  const CUresult status = cuLaunchHostFunc(stream, carry_out, queued);
  if (status == CUDA_SUCCESS) return {CU_FILE_SUCCESS, status};
  delete queued;
  return {CU_FILE_CUDA_DRIVER_ERROR, status};
}

}  // namespace

CUfileError_t cuFileWriteAsync(CUfileHandle_t file, void* memory, size_t* size, off_t* file_offset,
                               off_t* memory_offset, ssize_t* written, CUstream stream) {
  return submit({true, file, memory, size, file_offset, memory_offset, written}, stream);
}

CUfileError_t cuFileReadAsync(CUfileHandle_t file, void* memory, size_t* size, off_t* file_offset,
                              off_t* memory_offset, ssize_t* read, CUstream stream) {
  return submit({false, file, memory, size, file_offset, memory_offset, read}, stream);
}
