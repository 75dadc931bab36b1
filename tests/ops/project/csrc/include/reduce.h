#pragma once
#include "convert.h"
inline float reduce(float x) { return widen(x) + 1; }
