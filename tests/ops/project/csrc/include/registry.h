#pragma once
struct Library {
  void def(const char* schema);
  void impl(const char* name, int key, float (*kernel)(float));
};
#define TORCH_LIBRARY_EXPAND(name, library) void register_##library(Library& library)
