#include "reduce.h"
float rms_norm(float x) { return reduce(x); }
float add_norm(float x) { return reduce(x + x); }
