#pragma once
#include <cfloat>
#include <hip/hip_runtime.h>
namespace at::cuda {
inline hipStream_t getCurrentCUDAStream(int = -1) { return nullptr; }
inline hipDeviceProp_t* getCurrentDeviceProperties() {
  static hipDeviceProp_t props{};
  (void)hipGetDeviceProperties(&props, 0);
  return &props;
}
}
