void scale(float* out, const float* in, long count, float factor) {
  for (long at = 0; at < count; ++at) out[at] = in[at] * factor;
}
