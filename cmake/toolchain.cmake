set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)
set(CMAKE_BUILD_RPATH_USE_ORIGIN ON)

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()

# With paths taken relative to the sources, checkouts in different folders share the cache.
find_program(COLLIGO_CCACHE ccache)
if(COLLIGO_CCACHE AND NOT CMAKE_CXX_COMPILER_LAUNCHER)
  set(CMAKE_CXX_COMPILER_LAUNCHER env CCACHE_BASEDIR=${PROJECT_SOURCE_DIR} CCACHE_NOHASHDIR=1 ${COLLIGO_CCACHE})
endif()

# Unity files name their sources by absolute paths, which would reach `__FILE__` and defeat that sharing.
add_compile_options(-fmacro-prefix-map=${PROJECT_SOURCE_DIR}/=)

# A fused multiply-add would change the bits of a result with the instruction set.
add_compile_options(-Wall -Wextra -Wshadow -ffp-contract=off)

if(COLLIGO_SANITIZE)
  add_compile_options(-fsanitize=${COLLIGO_SANITIZE} -fno-sanitize-recover=all -fno-omit-frame-pointer)
  add_link_options(-fsanitize=${COLLIGO_SANITIZE})
endif()
