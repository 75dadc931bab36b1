template <int Width>
__global__ void scale_blocks(const float* in, float* out) {
  const int index = blockIdx.x * Width + threadIdx.x;
  out[index] = in[index] * 2.0f;
}

void launch_scale(const float* in, float* out, long count) { scale_blocks<64><<<count / 64, 64>>>(in, out); }
