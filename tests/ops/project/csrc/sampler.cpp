#include "registry.h"
static float top_k(float x) { return x; }
TORCH_LIBRARY_EXPAND(TORCH_EXTENSION_NAME, extra) { extra.impl("top_k", 0, &top_k); }
