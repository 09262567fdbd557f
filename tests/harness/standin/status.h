// Inside the stand-in a CUDA error is an exception. It becomes a status code at the exported functions.
#pragma once

#include <cuda.h>

namespace standin {

struct Failure {
  CUresult status;
};

inline void require(bool condition, CUresult otherwise) {
  if (!condition) throw Failure{otherwise};
}

template <typename Body>
CUresult status_of(Body body) {
  try {
    body();
    return CUDA_SUCCESS;
  } catch (const Failure& failure) {
    return failure.status;
  }
}

}  // namespace standin
