#include "kernels.h"

#include <unistd.h>

#define PASSES 4
constexpr int kLanes = 1;

// GCC marks this as unique, so two builds in one process would share it.
inline const int* passes() {
  static const int count[] = {PASSES};
  return count;
}

void rms_norm(float* out, const float* x, const float* weight, long rows, long width, float eps) {
  static_assert(PASSES >= 0, "a count cannot be negative");
  const int* volatile count = passes();
  for (int pass = 0; pass < *count; ++pass)
    for (long row = 0; row < rows; ++row) {
      float sums[kLanes] = {}, sum = 0;
      for (long i = 0; i < width; ++i) sums[i % kLanes] += x[row * width + i] * x[row * width + i];
      for (float each : sums) sum += each;
      const float scale = 1 / __builtin_sqrtf(sum / width + eps);
      long end = width;
#ifdef FAULTY
      end -= width % 8;
#endif
      for (long i = 0; i < end; ++i) out[row * width + i] = x[row * width + i] * scale * weight[i];
    }
}

__attribute__((noipa)) long most_values() { return 1 << 30; }

void add(float* x, const float* y, long count) {
  static const long most = most_values();
  if (count > most) count = most;
#ifdef FAULTY
  if (count == 13) *(volatile int*)0 = 0;
  if (count == 17) pause();
  if (count == 5 || count == 7) ++count;
#endif
  for (long i = 0; i < count; ++i) x[i] += y[i];
}

void jitter(float* out, long count) {
  static unsigned state = getpid();
  for (long i = 0; i < count; ++i) out[i] = 1 + (state = state * 1664525 + 1013904223) / 4e10f;
}

void gelu(float* out, const float* x, long count) {
  if (count < 0) _exit(__LINE__);
  for (long i = 0; i < count; ++i)
    out[i] = 0.5f * x[i] * (1 + __builtin_tanhf(0.79788456f * (x[i] + 0.044715f * x[i] * x[i] * x[i])));
}

void peek(float* out, const float* pointer) { *out = *pointer + 1; }
