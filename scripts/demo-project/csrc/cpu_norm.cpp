#include <cmath>

#include "launch.h"

// How many sums are kept side by side.
constexpr int kLanes = 1;

void normalise_rows(float* out, const float* in, int rows, int width) {
  for (int row = 0; row < rows; ++row, in += width, out += width) {
    float sums[kLanes] = {}, sum = 0;
    int i = 0;
    for (; i + kLanes <= width; i += kLanes)
      for (int lane = 0; lane < kLanes; ++lane) sums[lane] += in[i + lane] * in[i + lane];
    for (; i < width; ++i) sum += in[i] * in[i];
    for (float each : sums) sum += each;
    const float scale = 1 / std::sqrt(sum / width + 1e-5f);
    for (i = 0; i < width; ++i) out[i] = in[i] * scale;
  }
}
