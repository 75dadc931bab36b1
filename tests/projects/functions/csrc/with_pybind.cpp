#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>

void scale(float* out, const float* in, long count, float factor);
struct Handle {};

PYBIND11_MODULE(_C, module) {
  using Array = pybind11::array_t<float>;
  module.def("scale", [](Array out, Array in, float factor) { scale(out.mutable_data(), in.data(), in.size(), factor); });
  pybind11::class_<Handle>(module, "Handle").def(pybind11::init());
  module.def("use", [](Handle, int value) { return value; });
}
