#define KERNEL(name) float name(float x) { return x; }
KERNEL(gelu_new)
float swap_blocks(float x) { return -x; }
