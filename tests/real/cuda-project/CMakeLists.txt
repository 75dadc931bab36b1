cmake_minimum_required(VERSION 3.26)
project(scaler LANGUAGES CXX CUDA)

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(
  COMMAND ${Python_EXECUTABLE} -c "import importlib.util as u; print(*u.find_spec('torch').submodule_search_locations)"
  OUTPUT_VARIABLE torch OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)

Python_add_library(_C MODULE WITH_SOABI csrc/bindings.cpp csrc/scale.cu)
target_compile_features(_C PRIVATE cxx_std_20)
target_include_directories(_C SYSTEM PRIVATE ${torch}/include)
target_link_libraries(_C PRIVATE ${torch}/lib/libtorch_cpu.so ${torch}/lib/libc10.so)
install(TARGETS _C LIBRARY DESTINATION scaler COMPONENT _C)
