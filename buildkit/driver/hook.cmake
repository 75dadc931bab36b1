# Included through CMAKE_PROJECT_TOP_LEVEL_INCLUDES. Once the project has defined its targets, this
# puts buildkit's shim in front of whatever launcher they have, and has the linker list what it reads.

function(buildkit_hook_directory directory link_lists)
  # A rule launcher would stand outside the shim, so it is taken off and handed to the shim too.
  get_property(outer DIRECTORY "${directory}" PROPERTY RULE_LAUNCH_COMPILE)
  if(NOT outer)
    set(outer "${ARGN}")
  endif()
  set_property(DIRECTORY "${directory}" PROPERTY RULE_LAUNCH_COMPILE "")

  get_property(targets DIRECTORY "${directory}" PROPERTY BUILDSYSTEM_TARGETS)
  foreach(target IN LISTS targets)
    get_property(type TARGET ${target} PROPERTY TYPE)
    if(type MATCHES "^(UTILITY|INTERFACE_LIBRARY)$")
      continue()
    endif()
    get_property(rule TARGET ${target} PROPERTY RULE_LAUNCH_COMPILE)
    if(NOT rule)
      set(rule "${outer}")
    endif()
    separate_arguments(rule UNIX_COMMAND "${rule}")
    set_property(TARGET ${target} PROPERTY RULE_LAUNCH_COMPILE "")
    foreach(language C CXX CUDA HIP)
      get_property(own TARGET ${target} PROPERTY ${language}_COMPILER_LAUNCHER)
      set(via ${rule} ${own})
      list(TRANSFORM via PREPEND "--via=")
      set_property(TARGET ${target} PROPERTY ${language}_COMPILER_LAUNCHER "${BUILDKIT_SHIM}" ${via})
    endforeach()
    if(link_lists AND type MATCHES "^(MODULE_LIBRARY|SHARED_LIBRARY|EXECUTABLE)$")
      set_property(TARGET ${target} APPEND PROPERTY LINK_OPTIONS
        "$<HOST_LINK:LINKER:--dependency-file=CMakeFiles/${target}.link.d>")
    endif()
  endforeach()

  get_property(children DIRECTORY "${directory}" PROPERTY SUBDIRECTORIES)
  foreach(child IN LISTS children)
    buildkit_hook_directory("${child}" "${link_lists}" "${outer}")
  endforeach()
endfunction()

function(buildkit_hook)
  execute_process(COMMAND "${CMAKE_LINKER}" --help OUTPUT_VARIABLE options ERROR_QUIET)
  string(REGEX MATCH "dependency-file" link_lists "${options}")
  get_property(outer GLOBAL PROPERTY RULE_LAUNCH_COMPILE)
  set_property(GLOBAL PROPERTY RULE_LAUNCH_COMPILE "")
  buildkit_hook_directory("${CMAKE_SOURCE_DIR}" "${link_lists}" "${outer}")
endfunction()

# Deferred twice, to run after the calls that the project defers itself.
cmake_language(DEFER DIRECTORY "${CMAKE_SOURCE_DIR}" CALL cmake_language DEFER CALL buildkit_hook)
