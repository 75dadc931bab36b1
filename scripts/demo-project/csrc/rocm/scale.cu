#include <cuda_runtime.h>

#include "../launch.h"

__global__ void scale_kernel(float* values, float factor, int count) {
  const int index = blockIdx.x * kBlockSize + threadIdx.x;
  if (index < count) values[index] = values[index] * factor;
}

void launch_scale(float* values, float factor, int count) {
  const cudaStream_t stream = nullptr;
  const int blocks = (count + kBlockSize - 1) / kBlockSize;
  scale_kernel<<<blocks, kBlockSize, 0, stream>>>(values, factor, count);
}
