#include <ATen/core/Tensor.h>
#include <ATen/ops/empty_like.h>
#include <Python.h>
#include <torch/library.h>

void launch_scale(const float* in, float* out, long count);

static at::Tensor scale(const at::Tensor& in) {
  // The kernel takes whole blocks only; any other shape falls back on torch.
  if (in.numel() % 64 != 0) return in.mul(2);
  at::Tensor out = at::empty_like(in);
  launch_scale(in.data_ptr<float>(), out.data_ptr<float>(), in.numel());
  return out;
}

TORCH_LIBRARY(scaler, library) {
  library.def("scale(Tensor x) -> Tensor");
  library.impl("scale", c10::DispatchKey::CUDA, &scale);
}

PyMODINIT_FUNC PyInit__C() {
  static PyModuleDef module = {PyModuleDef_HEAD_INIT, "_C"};
  return PyModule_Create(&module);
}
