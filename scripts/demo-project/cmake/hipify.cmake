# hipify(NAME RESULT SOURCE...): a target hipifyNAME that copies csrc/ into the build tree and
# translates it there on every build, as vLLM's does. RESULT lists the generated .hip files.
function(hipify name result)
  list(TRANSFORM ARGN REPLACE "^(.*)\\.cu$" "${CMAKE_BINARY_DIR}/\\1.hip" OUTPUT_VARIABLE generated)
  add_custom_target(hipify${name}
    COMMAND "${Python_EXECUTABLE}" "${CMAKE_SOURCE_DIR}/cmake/hipify.py"
            -p "${CMAKE_SOURCE_DIR}/csrc" -o "${CMAKE_BINARY_DIR}/csrc" ${ARGN}
    DEPENDS ${ARGN}
    BYPRODUCTS ${generated}
    VERBATIM)
  set(${result} ${generated} PARENT_SCOPE)
endfunction()
