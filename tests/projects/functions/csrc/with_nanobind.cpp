#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

double total(const float* in, long count);

NB_MODULE(_nano, module) {
  module.def("total", [](nanobind::ndarray<const float> in) { return total(in.data(), in.size()); });
}
