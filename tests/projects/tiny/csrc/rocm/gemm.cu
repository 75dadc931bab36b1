#include <cuda_runtime.h>
#include <sdk.h>

#include "../cuda_compat.h"
#include "tuning.h"

#ifdef __HIP_DEVICE_COMPILE__
#include "device_only.h"
#else
#define WAVE 0
#endif

__global__ void gemm_kernel(volatile int* out) {
  out[0] = MARK(1);
  out[2] = TILE;
  out[4] = WAVE;
  out[6] = COMPAT;
}

__global__ void bias_kernel(volatile int* out) { out[0] = SDK_VALUE; }
