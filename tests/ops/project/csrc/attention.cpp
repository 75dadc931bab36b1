#include "reduce.h"
float paged_attention(float x) { return reduce(x); }
