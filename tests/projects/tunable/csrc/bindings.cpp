#include <ATen/core/Tensor.h>
#include <ATen/ops/zeros_like.h>
#include <Python.h>
#include <torch/library.h>

#include "kernels.h"

static float* data(const at::Tensor& tensor) { return tensor.data_ptr<float>(); }

static void norm_op(at::Tensor& out, const at::Tensor& x, const at::Tensor& weight, double eps) {
  rms_norm(data(out), data(x), data(weight), x.size(0), x.size(1), eps);
}

static void add_op(at::Tensor& x, const at::Tensor& y) { add(data(x), data(y), x.numel()); }

static void jitter_op(at::Tensor& out) { jitter(data(out), out.numel()); }

static void gelu_op(at::Tensor& out, const at::Tensor& x) { gelu(data(out), data(x), x.numel()); }

static void peek_op(at::Tensor& out, int64_t pointer) { peek(data(out), (const float*)pointer); }

static at::Tensor total_op(at::TensorList parts, const std::optional<at::Tensor>& bias) {
  at::Tensor sum = at::zeros_like(parts[0]);
  for (const at::Tensor& part : parts) add(data(sum), data(part), sum.numel());
  if (bias) add(data(sum), data(*bias), sum.numel());
  return sum;
}

TORCH_LIBRARY(_C, ops) {
  ops.def("rms_norm(Tensor(a!) out, Tensor x, Tensor weight, float eps) -> ()");
  ops.impl("rms_norm", c10::kCPU, &norm_op);
  ops.def("add_(Tensor(a!) x, Tensor y) -> ()");
  ops.impl("add_", c10::kCPU, &add_op);
  ops.def("jitter(Tensor(a!) out) -> ()");
  ops.impl("jitter", c10::kCPU, &jitter_op);
  ops.def("gelu_new(Tensor(a!) out, Tensor input) -> ()");
  ops.impl("gelu_new", c10::kCPU, &gelu_op);
  ops.def("peek(Tensor(a!) out, int pointer) -> ()");
  ops.impl("peek", c10::kCPU, &peek_op);
  ops.def("total(Tensor[] parts, *, Tensor? bias=None) -> Tensor", &total_op);
}

PyMODINIT_FUNC PyInit__C() {
  static PyModuleDef module = {PyModuleDef_HEAD_INIT, "_C"};
  return PyModule_Create(&module);
}
