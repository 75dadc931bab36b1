# A small project shaped like vLLM: .cu sources, translated by torch's hipify, behind a torch op.
cmake_minimum_required(VERSION 3.26)
project(minivllm LANGUAGES CXX HIP)
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_HIP_STANDARD 17)

include(cmake/hipify.cmake)
find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)

# find_package(Torch) would demand a CUDA toolkit of PyPI's torch, which this needs no part of.
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c
          "import importlib.util as u; print(u.find_spec('torch').submodule_search_locations[0])"
  OUTPUT_VARIABLE TORCH_HOME OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)

hipify(_rocm_C KERNELS csrc/rocm/scale.cu csrc/rocm/reduce.cu)
Python_add_library(_rocm_C MODULE ${KERNELS} csrc/cpu_norm.cpp csrc/rocm/bindings.cpp)
add_dependencies(_rocm_C hipify_rocm_C)
set_target_properties(_rocm_C PROPERTIES SUFFIX .abi3.so)
target_include_directories(_rocm_C PRIVATE "${CMAKE_BINARY_DIR}/csrc")
target_include_directories(_rocm_C SYSTEM PRIVATE "${TORCH_HOME}/include")
target_link_libraries(_rocm_C PRIVATE "${TORCH_HOME}/lib/libtorch_cpu.so" "${TORCH_HOME}/lib/libc10.so")
install(TARGETS _rocm_C LIBRARY DESTINATION minivllm COMPONENT _rocm_C)
