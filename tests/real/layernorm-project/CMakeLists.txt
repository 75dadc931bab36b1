# vLLM's layernorm kernels as an extension of their own. check-cuda-tuning copies vLLM's csrc/ in.
cmake_minimum_required(VERSION 3.26)
project(norms LANGUAGES CXX CUDA)
set(CMAKE_CUDA_RUNTIME_LIBRARY Shared)

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(CUDAToolkit REQUIRED)
execute_process(
  COMMAND ${Python_EXECUTABLE} -c "import importlib.util as u; print(*u.find_spec('torch').submodule_search_locations)"
  OUTPUT_VARIABLE torch OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)

Python_add_library(_C MODULE WITH_SOABI bindings.cpp csrc/layernorm_kernels.cu)
target_compile_features(_C PRIVATE cxx_std_17 cuda_std_17)
target_compile_options(_C PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr -DENABLE_FP8>)
target_include_directories(_C PRIVATE csrc)
target_include_directories(_C SYSTEM PRIVATE ${torch}/include ${torch}/include/torch/csrc/api/include)
# A small toolkit lacks the libraries' headers, which torch's own packages have.
target_compile_options(_C PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:-Xcompiler=-idirafter,${torch}/../nvidia/cu13/include>)
target_link_libraries(_C PRIVATE ${torch}/lib/libtorch_cpu.so ${torch}/lib/libc10.so ${torch}/lib/libc10_cuda.so
                      ${torch}/lib/libtorch_cuda.so CUDA::cudart)
install(TARGETS _C LIBRARY DESTINATION norms COMPONENT _C)
