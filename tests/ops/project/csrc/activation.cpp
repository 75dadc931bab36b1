// Comes after rms_norm(x) { in a layer.
float silu_and_mul(float x) { return x * x; }
