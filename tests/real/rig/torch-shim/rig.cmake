# What a ROCm build of torch would supply, so that vLLM builds against the CPU one.
set(HIP_FOUND TRUE)
include_directories(SYSTEM "${CMAKE_CURRENT_LIST_DIR}/include")
link_libraries("${ROCM_PATH}/lib/libamdhip64.so")
add_link_options("LINKER:-rpath,${ROCM_PATH}/lib")
set(FETCHCONTENT_SOURCE_DIR_TRITON_KERNELS "${CMAKE_CURRENT_LIST_DIR}/triton_kernels" CACHE PATH "")
