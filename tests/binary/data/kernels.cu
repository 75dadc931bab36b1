// The source of the fat binaries beside it, made with nvcc 13.0 by:
//   nvcc -fatbin -gencode arch=compute_80,code=sm_80 -gencode arch=compute_90a,code=sm_90a \
//     -gencode arch=compute_90,code=compute_90 -Xfatbin -compress-all kernels.cu -o zstd.fatbin
//   nvcc -fatbin -gencode arch=compute_80,code=sm_80 --compress-mode=speed -Xfatbin -compress-all kernels.cu -o lz4.fatbin
//   nvcc -fatbin -gencode arch=compute_80,code=sm_80 --no-compress -DFACTOR=5.f kernels.cu -o edited.fatbin
#ifndef FACTOR
#define FACTOR 3.f
#endif

__device__ __noinline__ float times(float x) { return x * FACTOR; }

__global__ void scale(float* p) { p[threadIdx.x] = times(p[threadIdx.x]); }

__global__ void reverse(float* p) {
  __shared__ float tile[64];
  tile[threadIdx.x] = p[threadIdx.x];
  __syncthreads();
  p[threadIdx.x] = tile[63 - threadIdx.x];
}
