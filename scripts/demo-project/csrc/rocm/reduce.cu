#include <cuda_runtime.h>

#include "../launch.h"

__global__ void sum_kernel(const float* values, float* total, int count) {
  __shared__ float partial[kBlockSize];
  float sum = 0;
  for (int index = threadIdx.x; index < count; index += kBlockSize) sum += values[index];
  partial[threadIdx.x] = sum;
  for (int stride = kBlockSize / 2; stride > 0; stride /= 2) {
    __syncthreads();
    if (threadIdx.x < stride) partial[threadIdx.x] += partial[threadIdx.x + stride];
  }
  if (threadIdx.x == 0) *total = partial[0];
}

void launch_sum(const float* values, float* total, int count) {
  const cudaStream_t stream = nullptr;
  sum_kernel<<<1, kBlockSize, 0, stream>>>(values, total, count);
}
