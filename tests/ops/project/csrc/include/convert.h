#pragma once
inline float widen(float x) { return x; }
