#include <Python.h>
#include <torch/csrc/stable/library.h>

#include "ops.h"

STABLE_TORCH_LIBRARY(_C, ops) {
  ops.def("silu_and_mul(Tensor! out, Tensor input) -> ()");
  ops.def("rotary(Tensor positions, Tensor! q, Tensor!? k, int size, Tensor table, bool neox, int offset, bool inverse) -> ()");
  ops.def("to_int8(Tensor! out, Tensor input, Tensor! scale, Tensor!? zero) -> ()");
  ops.def("to_fp8(Tensor! out, Tensor input, Tensor scale, int[]? group) -> ()");
  ops.def("store(Tensor k, Tensor v, Tensor! keys, Tensor! values, Tensor slots, str kind, Tensor ks, Tensor vs) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(_C, CUDA, ops) {
  ops.impl("silu_and_mul", TORCH_BOX(&silu_and_mul));
  ops.impl("rotary", TORCH_BOX(&rotary_embedding));
  ops.impl("to_int8", TORCH_BOX(&dynamic_scaled_int8_quant));
  ops.impl("to_fp8", TORCH_BOX(&static_scaled_fp8_quant));
  ops.impl("store", TORCH_BOX(&reshape_and_cache_flash));
}

void double_in_place(float* values);

static PyObject* doubling(PyObject*, PyObject* pointer) {
  double_in_place((float*)PyLong_AsVoidPtr(pointer));
  Py_RETURN_NONE;
}

PyMODINIT_FUNC PyInit__C() {
  static PyMethodDef functions[] = {{"doubling", doubling, METH_O}, {}};
  static PyModuleDef module = {PyModuleDef_HEAD_INIT, "_C", nullptr, -1, functions};
  return PyModule_Create(&module);
}
