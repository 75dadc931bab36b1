#include <cuda_runtime.h>
#include <sdk.h>

__global__ void attention_kernel(volatile int* out) { out[0] = MARK(2); }
