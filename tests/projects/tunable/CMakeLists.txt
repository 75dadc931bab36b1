cmake_minimum_required(VERSION 3.26)
project(tunable LANGUAGES CXX)
set(CMAKE_CXX_STANDARD 17)
find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c
          "import importlib.util as u; print(u.find_spec('torch').submodule_search_locations[0])"
  OUTPUT_VARIABLE TORCH_HOME OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)

# This gives it the very name of torch's own _C.
Python_add_library(_C MODULE WITH_SOABI csrc/bindings.cpp csrc/kernels.cpp)
set_source_files_properties(csrc/bindings.cpp PROPERTIES COMPILE_OPTIONS -O0)
set_source_files_properties(csrc/kernels.cpp PROPERTIES COMPILE_DEFINITIONS "${FAULT}")
target_include_directories(_C SYSTEM PRIVATE "${TORCH_HOME}/include")
target_link_libraries(_C PRIVATE "${TORCH_HOME}/lib/libtorch_cpu.so" "${TORCH_HOME}/lib/libc10.so")
install(TARGETS _C LIBRARY DESTINATION tunable COMPONENT _C)
