#pragma once
void rms_norm(float* out, const float* x, const float* weight, long rows, long width, float eps);
void add(float* x, const float* y, long count);
void jitter(float* out, long count);
void gelu(float* out, const float* x, long count);
void peek(float* out, const float* pointer);
