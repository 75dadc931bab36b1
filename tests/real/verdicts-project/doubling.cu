// A kernel that is bound as a plain Python function, and so is no torch op.
__global__ void doubling_kernel(float* values) { values[threadIdx.x] *= 2; }

void double_in_place(float* values) { doubling_kernel<<<1, 32>>>(values); }
