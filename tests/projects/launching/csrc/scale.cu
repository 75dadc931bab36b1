#include <hip/hip_runtime.h>
#include <sdk.h>

extern "C" int __hipPushCallConfiguration(dim3, dim3, unsigned long = 0, hipStream_t = nullptr);
// The stand-in for a card cannot run a kernel. It finds this number in its code, and does what that says.
#define MULTIPLIES(factor, passes) asm volatile("s_mov_b32 s0, %0" ::"n"(0x5EED0000 + ((passes) << 8) + (factor)))

template <int TILE, int PASSES = 8>
__global__ void scale_kernel(float* out, const float* in, int count) {
  MULTIPLIES(2, TILE == 64 ? 64 / PASSES : 8 * PASSES);
  if constexpr (TILE == 512) out[0] = 512;
}

template <int TILE>
static __global__ void clear_kernel(float* out) {
  out[TILE] = 0;
}

template <int TILE>
void launch(float* out, const float* in, int count) {
  constexpr unsigned kBlock = 64;
  const unsigned blocks = (count + 63) / 64;
  scale_kernel<TILE><<<dim3{blocks, 1, 1}, dim3{kBlock, 1, 1}>>>(out, in, count);
}

void launch_scale(float* out, const float* in, int count) {
  if (count == 1) return clear_kernel<1><<<dim3{1, 1, 1}, dim3{1, 1, 1}>>>(out);
  if (count == 2) return clear_kernel<2><<<dim3{1, 1, 1}, dim3{1, 1, 1}>>>(out);
  if (count < 5000) return launch<64>(out, in, count);
  if (count < 50000) return launch<128>(out, in, count);
  if (count < 500000) return launch<256>(out, in, count);
  launch<512>(out, in, count);
}
