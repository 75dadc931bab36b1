# Five ops of vLLM 0.35.0 as an extension of their own. check-cuda-verdicts copies its csrc/ in.
cmake_minimum_required(VERSION 3.26)
project(layer LANGUAGES CXX CUDA)
set(CMAKE_CUDA_RUNTIME_LIBRARY Shared)

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(CUDAToolkit REQUIRED)
execute_process(
  COMMAND ${Python_EXECUTABLE} -c "import importlib.util as u; print(*u.find_spec('torch').submodule_search_locations)"
  OUTPUT_VARIABLE torch OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)

Python_add_library(_C MODULE WITH_SOABI bindings.cpp doubling.cu csrc/activation_kernels.cu csrc/cache_kernels.cu
                   csrc/pos_encoding_kernels.cu csrc/quantization/w8a8/int8/scaled_quant.cu
                   csrc/quantization/w8a8/fp8/common.cu)
target_compile_definitions(_C PRIVATE USE_CUDA TORCH_TARGET_VERSION=0x020B000000000000ULL)
target_compile_features(_C PRIVATE cxx_std_20 cuda_std_20)
target_compile_options(_C PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr --extended-lambda -DENABLE_FP8>)
target_include_directories(_C PRIVATE csrc)
target_include_directories(_C SYSTEM PRIVATE ${torch}/include ${torch}/include/torch/csrc/api/include)
# A small toolkit lacks the libraries' headers, which torch's own packages have.
target_compile_options(_C PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:-Xcompiler=-idirafter,${torch}/../nvidia/cu13/include>)
target_link_libraries(_C PRIVATE ${torch}/lib/libtorch_cpu.so ${torch}/lib/libc10.so ${torch}/lib/libc10_cuda.so
                      ${torch}/lib/libtorch_cuda.so CUDA::cudart CUDA::cuda_driver)
install(TARGETS _C LIBRARY DESTINATION layer COMPONENT _C)
