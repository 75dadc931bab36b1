# vLLM 0.35.0's Python package, with four of its ops. check-cuda-loop copies its vllm/ and csrc/ in.
cmake_minimum_required(VERSION 3.26)
project(engine LANGUAGES CXX CUDA)
set(CMAKE_CUDA_RUNTIME_LIBRARY Shared)

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(CUDAToolkit REQUIRED)
execute_process(
  COMMAND ${Python_EXECUTABLE} -c "import importlib.util as u; print(*u.find_spec('torch').submodule_search_locations)"
  OUTPUT_VARIABLE torch OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)

set(target _C_stable_libtorch)
Python_add_library(${target} MODULE WITH_SOABI bindings.cpp csrc/activation_kernels.cu csrc/layernorm_kernels.cu
                   csrc/moe/moe_align_sum_kernels.cu)
target_compile_definitions(${target} PRIVATE USE_CUDA TORCH_TARGET_VERSION=0x020B000000000000ULL)
target_compile_features(${target} PRIVATE cxx_std_20 cuda_std_20)
target_compile_options(${target} PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr --extended-lambda -DENABLE_FP8>)
target_include_directories(${target} PRIVATE csrc)
target_include_directories(${target} SYSTEM PRIVATE ${torch}/include ${torch}/include/torch/csrc/api/include)
# A small toolkit lacks the libraries' headers, which torch's own packages have.
target_compile_options(${target} PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:-Xcompiler=-idirafter,${torch}/../nvidia/cu13/include>)
target_link_libraries(${target} PRIVATE ${torch}/lib/libtorch_cpu.so ${torch}/lib/libc10.so ${torch}/lib/libc10_cuda.so
                      ${torch}/lib/libtorch_cuda.so CUDA::cudart)
install(TARGETS ${target} LIBRARY DESTINATION vllm COMPONENT ${target})
