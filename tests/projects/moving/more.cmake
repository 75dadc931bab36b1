# What the random sequences add to the tiny project: each way for a build to depend on something.
set(made ${CMAKE_BINARY_DIR}/made)

set(ONCE 50)
if(NOT EXISTS ${made}/once)
  file(WRITE ${made}/once/source_${ONCE}.cpp "#include <sdk.h>\nint once = MARK(${ONCE});\n")
endif()
file(GLOB once ${made}/once/*.cpp)
file(GLOB_RECURSE plugins csrc/plugins/*.cpp)

include(FetchContent)
set(TAG v1)
if(NOT EXISTS ${FETCHCONTENT_BASE_DIR}/dep-src/dep.h)
  FetchContent_Populate(dep QUIET SOURCE_DIR ${FETCHCONTENT_BASE_DIR}/dep-src
                        GIT_REPOSITORY file://${ORIGIN} GIT_TAG ${TAG}
                        PATCH_COMMAND sh ${CMAKE_SOURCE_DIR}/tools/patch.sh)
endif()

add_custom_command(OUTPUT ${made}/generated.h COMMAND sh ${CMAKE_SOURCE_DIR}/tools/generate.sh ${made})

find_path(OPTIONAL_DIR optional.h PATHS ${OUTSIDE}/optional ${CMAKE_SOURCE_DIR}/vendor NO_DEFAULT_PATH)
set(found 70)
if(OPTIONAL_DIR)
  math(EXPR found "${found} + 1")
endif()
if(IS_DIRECTORY ${CMAKE_SOURCE_DIR}/switch)
  math(EXPR found "${found} + 2")
endif()
file(READ tools/tile.txt tile)

target_sources(${TARGET} PRIVATE csrc/more.cpp ${made}/generated.h ${once} ${plugins})
set_source_files_properties(csrc/more.cpp PROPERTIES
  COMPILE_DEFINITIONS "FOUND=${found};READ=${tile}"
  INCLUDE_DIRECTORIES "${made};${FETCHCONTENT_BASE_DIR}/dep-src"
  COMPILE_OPTIONS "-Wa,-I${CMAKE_SOURCE_DIR}/tools")
