// Registers the op through torch's C interface, whose headers would take seconds to parse.
#include <cstdint>

extern "C" {
int aoti_torch_library_init_def(const char*, const char*, uint32_t, void**);
int aoti_torch_library_init_impl(const char*, const char*, const char*, uint32_t, void**);
int aoti_torch_library_def(void*, const char*);
int aoti_torch_library_impl(void*, const char*, void (*)(void**, uint64_t, uint64_t));
int aoti_torch_get_data_ptr(void*, float**);
int aoti_torch_get_numel(void*, int64_t*);
int aoti_torch_delete_tensor_object(void*);
}

void launch_scale(float* out, const float* in, int count);

static void scale(void** stack, uint64_t, uint64_t) {
  float *out, *in;
  int64_t count;
  aoti_torch_get_data_ptr(stack[0], &out);
  aoti_torch_get_data_ptr(stack[1], &in);
  aoti_torch_get_numel(stack[1], &count);
  launch_scale(out, in, count);
  aoti_torch_delete_tensor_object(stack[0]);
  aoti_torch_delete_tensor_object(stack[1]);
}

static const bool is_registered = [] {
  void* library;
  aoti_torch_library_init_def("_rocm_C", "", 0, &library);
  aoti_torch_library_def(library, "scale(Tensor(a!) out, Tensor x) -> ()");
  aoti_torch_library_init_impl("_rocm_C", "CPU", "", 0, &library);
  return !aoti_torch_library_impl(library, "scale", scale);
}();
