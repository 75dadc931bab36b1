#include <ATen/core/Tensor.h>
#include <Python.h>
#include <torch/library.h>

void rms_norm(at::Tensor&, at::Tensor&, at::Tensor&, double);
void fused_add_rms_norm(at::Tensor&, at::Tensor&, at::Tensor&, double);

TORCH_LIBRARY(_C, ops) {
  ops.def("rms_norm(Tensor! out, Tensor x, Tensor weight, float eps) -> ()");
  ops.impl("rms_norm", c10::kCUDA, &rms_norm);
  ops.def("fused_add_rms_norm(Tensor! x, Tensor! residual, Tensor weight, float eps) -> ()");
  ops.impl("fused_add_rms_norm", c10::kCUDA, &fused_add_rms_norm);
}

PyMODINIT_FUNC PyInit__C() {
  static PyModuleDef module = {PyModuleDef_HEAD_INIT, "_C"};
  return PyModule_Create(&module);
}
