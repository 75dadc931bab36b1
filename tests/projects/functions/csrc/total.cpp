double total(const float* in, long count) {
  double sum = 0;
  for (long at = 0; at < count; ++at) sum += in[at];
  return sum;
}
