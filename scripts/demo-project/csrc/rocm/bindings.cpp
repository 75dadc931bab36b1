#include <ATen/core/Tensor.h>
#include <Python.h>
#include <torch/library.h>

#include "../launch.h"

static void scale(at::Tensor& values, double factor) {
  launch_scale(values.data_ptr<float>(), factor, values.numel());
}

static void sum(const at::Tensor& values, at::Tensor& total) {
  launch_sum(values.data_ptr<float>(), total.data_ptr<float>(), values.numel());
}

static void rms_norm(at::Tensor& out, const at::Tensor& in) {
  normalise_rows(out.data_ptr<float>(), in.data_ptr<float>(), in.size(0), in.size(1));
}

TORCH_LIBRARY(_rocm_C, ops) {
  ops.def("scale(Tensor(a!) values, float factor) -> ()");
  ops.impl("scale", c10::kCUDA, &scale);
  ops.def("sum(Tensor values, Tensor(a!) total) -> ()");
  ops.impl("sum", c10::kCUDA, &sum);
  ops.def("rms_norm(Tensor(a!) out, Tensor x) -> ()");
  ops.impl("rms_norm", c10::kCPU, &rms_norm);
}

PyMODINIT_FUNC PyInit__rocm_C() {
  static PyModuleDef module = {PyModuleDef_HEAD_INIT, "_rocm_C"};
  return PyModule_Create(&module);
}
