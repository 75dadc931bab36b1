# A few operators in vLLM's layout. registry.h stands in for torch's headers, which are slow to compile.
cmake_minimum_required(VERSION 3.26)
project(tiny LANGUAGES CXX)

add_library(_C MODULE csrc/bindings.cpp csrc/attention.cpp csrc/norm.cpp csrc/activation.cpp csrc/cache.cpp)
add_library(_extra MODULE csrc/sampler.cpp)
foreach(name _C _extra)
  set_target_properties(${name} PROPERTIES PREFIX "" SUFFIX .abi3.so)
  target_compile_definitions(${name} PRIVATE TORCH_EXTENSION_NAME=${name})
  target_include_directories(${name} PRIVATE csrc/include)
  install(TARGETS ${name} LIBRARY DESTINATION tiny COMPONENT ${name})
endforeach()
