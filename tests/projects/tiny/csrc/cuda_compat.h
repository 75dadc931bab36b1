#pragma once
typedef cudaStream_t Stream;
#define COMPAT MARK(30)
