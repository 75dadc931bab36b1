#include <Python.h>
#include <torch/csrc/stable/library.h>

#include "moe/moe_ops.h"
#include "ops.h"

STABLE_TORCH_LIBRARY(_C, ops) {
  ops.def("silu_and_mul(Tensor! out, Tensor input) -> ()");
  ops.def("rms_norm(Tensor! out, Tensor input, Tensor? weight, float epsilon) -> ()");
  ops.def("cutlass_scaled_mm_supports_fp8(int capability) -> bool");
  ops.def("cutlass_scaled_mm_supports_block_fp8(int capability) -> bool");
}

// The package asks these as it is imported.
static bool never(int64_t) { return false; }

STABLE_TORCH_LIBRARY_IMPL(_C, CompositeExplicitAutograd, ops) {
  ops.impl("cutlass_scaled_mm_supports_fp8", TORCH_BOX(&never));
  ops.impl("cutlass_scaled_mm_supports_block_fp8", TORCH_BOX(&never));
}

STABLE_TORCH_LIBRARY_IMPL(_C, CUDA, ops) {
  ops.impl("silu_and_mul", TORCH_BOX(&silu_and_mul));
  ops.impl("rms_norm", TORCH_BOX(&rms_norm));
}

STABLE_TORCH_LIBRARY(_moe_C, ops) {
  ops.def("moe_sum(Tensor input, Tensor! out, Tensor? ids=None, Tensor? map=None) -> ()");
  ops.def("moe_align_block_size(Tensor ids, int experts, int block, Tensor! tokens, Tensor! owners, Tensor! padded, "
          "Tensor? map, Tensor(a!)? scatter=None) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(_moe_C, CUDA, ops) {
  ops.impl("moe_sum", TORCH_BOX(&moe_sum));
  ops.impl("moe_align_block_size", TORCH_BOX(&moe_align_block_size));
}

PyMODINIT_FUNC PyInit__C_stable_libtorch() {
  static PyModuleDef module = {PyModuleDef_HEAD_INIT, "_C_stable_libtorch", nullptr, -1};
  return PyModule_Create(&module);
}
