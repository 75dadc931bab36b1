#include "registry.h"
float paged_attention(float), rms_norm(float), add_norm(float), silu_and_mul(float), swap_blocks(float);
float gelu_new(float);

TORCH_LIBRARY_EXPAND(TORCH_EXTENSION_NAME, ops) {
  ops.def("paged_attention_v1(Tensor! out,"
          "                   Tensor query) -> ()");
  ops.impl("paged_attention_v1", 0, &paged_attention);
  ops.impl("rms_norm", 0, &rms_norm);
  ops.impl("fused_add_rms_norm", 0,
           &add_norm);
  ops.impl("silu_and_mul", 0, &silu_and_mul);
  ops.impl("gelu_new", 0, &gelu_new);
  ops.def("awq_gemm(Tensor a) -> Tensor");
#ifdef OTHER_VENDOR
  ops.impl("gelu_quick", 0, &silu_and_mul);
#endif
}

TORCH_LIBRARY_EXPAND(CONCAT(TORCH_EXTENSION_NAME, _cache_ops), cache_ops) {
  cache_ops.impl("swap_blocks", 0, &swap_blocks);
}
