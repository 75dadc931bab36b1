# Kernels behind pybind11, behind nanobind, and in Triton. None is a torch op.
cmake_minimum_required(VERSION 3.26)
set(CMAKE_CXX_ABI_COMPILED TRUE)
set(CMAKE_CXX_COMPILER_WORKS TRUE)
project(functions LANGUAGES CXX)
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)

include_directories(SYSTEM "${PYTHON_HEADERS}" "${PACKAGES}/pybind11/include" "${PACKAGES}/nanobind/include"
                    "${PACKAGES}/nanobind/ext/robin_map/include")
# The bindings would take three times as long with the optimiser.
set(bindings csrc/with_pybind.cpp csrc/with_nanobind.cpp "${PACKAGES}/nanobind/src/nb_combined.cpp")
set_source_files_properties(${bindings} PROPERTIES COMPILE_OPTIONS -O0)
add_library(_C MODULE csrc/with_pybind.cpp csrc/scale.cpp)
add_library(_nano MODULE csrc/with_nanobind.cpp csrc/total.cpp "${PACKAGES}/nanobind/src/nb_combined.cpp")
foreach(name _C _nano)
  set_target_properties(${name} PROPERTIES PREFIX "" SUFFIX .abi3.so)
  install(TARGETS ${name} LIBRARY DESTINATION functions COMPONENT ${name})
endforeach()
