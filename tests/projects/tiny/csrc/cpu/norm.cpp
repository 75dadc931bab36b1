#include <sdk.h>

#include "tuning.h"

#ifndef EXTRA
#define EXTRA MARK(4)
#endif

extern "C" void norm(volatile int* out) {
  out[0] = MARK(3);
  out[2] = TILE;
  out[4] = EXTRA;
  out[6] = SDK_VALUE;
}
