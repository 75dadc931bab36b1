# HIP kernels behind a torch op. They are launched on card/runtime.cpp, which stands in for a card's runtime.
cmake_minimum_required(VERSION 3.26)
foreach(language CXX HIP)
  set(CMAKE_${language}_ABI_COMPILED TRUE)
  set(CMAKE_${language}_COMPILER_WORKS TRUE)
endforeach()
set(CMAKE_CXX_COMPILER_ID_FLAGS_ALWAYS -c)
set(CMAKE_HIP_FLAGS_INIT -nogpuinc)
project(launching LANGUAGES CXX HIP)

add_library(_rocm_C MODULE csrc/bindings.cpp csrc/scale.cu)
set_source_files_properties(csrc/scale.cu PROPERTIES LANGUAGE HIP)
set_target_properties(_rocm_C PROPERTIES PREFIX "" SUFFIX .abi3.so HIP_ARCHITECTURES gfx90a LINKER_LANGUAGE CXX
                      INSTALL_RPATH_USE_LINK_PATH ON)
target_include_directories(_rocm_C SYSTEM PRIVATE "${OUTSIDE}")
target_link_libraries(_rocm_C PRIVATE "${OUTSIDE}/libcard.so" "${TORCH_LIBRARY}")
install(TARGETS _rocm_C LIBRARY DESTINATION launching COMPONENT _rocm_C)
