# The quickest project that is still shaped like vLLM. The tests add the demo's cmake/hipify.*.
cmake_minimum_required(VERSION 3.26)
# Spares each configure a trial build and a link. The tests' other projects have theirs.
if(NOT TRIAL_BUILD)
  foreach(language CXX HIP)
    set(CMAKE_${language}_ABI_COMPILED TRUE)
    set(CMAKE_${language}_COMPILER_WORKS TRUE)
  endforeach()
  set(CMAKE_CXX_COMPILER_ID_FLAGS_ALWAYS -c)
endif()
project(tiny LANGUAGES CXX)

execute_process(COMMAND "${Python_EXECUTABLE}" -Sc "import sysconfig; print(sysconfig.get_path('include'))"
                OUTPUT_VARIABLE PYTHON_HEADERS OUTPUT_STRIP_TRAILING_WHITESPACE)
include_directories(SYSTEM "${PYTHON_HEADERS}" "${OUTSIDE}")

function(extension name)
  add_library(${name} MODULE csrc/module.cpp ${ARGN})
  set_target_properties(${name} PROPERTIES PREFIX "" SUFFIX .abi3.so)
  target_compile_definitions(${name} PRIVATE NAME=${name})
  install(TARGETS ${name} LIBRARY DESTINATION tiny COMPONENT ${name})
endfunction()

extension(_C csrc/cpu/norm.cpp)
target_include_directories(_C PRIVATE csrc)

if(VLLM_TARGET_DEVICE STREQUAL "rocm")
  set(CMAKE_HIP_FLAGS_INIT -nogpuinc)
  enable_language(HIP)
  set(HIP_SUPPORTED_ARCHS "gfx906;gfx908;gfx90a")
  set(archs $ENV{PYTORCH_ROCM_ARCH})
  string(REPLACE ";" "|" supported "${HIP_SUPPORTED_ARCHS}")
  list(FILTER archs INCLUDE REGEX "^(${supported})$")

  include(cmake/hipify.cmake)
  hipify(_rocm_C KERNELS csrc/rocm/gemm.cu csrc/rocm/attention.cu)
  extension(_rocm_C ${KERNELS})
  add_dependencies(_rocm_C hipify_rocm_C)
  target_include_directories(_rocm_C PRIVATE "${CMAKE_BINARY_DIR}/csrc")
  set_target_properties(_rocm_C PROPERTIES HIP_ARCHITECTURES "${archs}")
endif()
