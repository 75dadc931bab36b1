#pragma once

constexpr int kBlockSize = 256;

void launch_scale(float* values, float factor, int count);
void launch_sum(const float* values, float* total, int count);
void normalise_rows(float* out, const float* in, int rows, int width);
