cmake_minimum_required(VERSION 3.25)
project(colligo VERSION 0.2.0 DESCRIPTION "Collective communication for C++, Python and PyTorch" LANGUAGES CXX)

option(COLLIGO_TESTS "Build the tests" OFF)
option(COLLIGO_EXAMPLES "Build the examples" ${COLLIGO_TESTS})
option(COLLIGO_PLUGINS "Build the device plugins whose headers are found" ON)
option(COLLIGO_PYTHON "Build the Python extension" OFF)
set(COLLIGO_SANITIZE "" CACHE STRING "Sanitizers to build with, as for -fsanitize=")

include(GNUInstallDirs)
include(cmake/toolchain.cmake)
include(cmake/dependencies.cmake)

# The library's code, with its internal headers. The command and the tests link it directly.
add_library(colligo_core OBJECT)
target_include_directories(colligo_core PUBLIC include src)
target_link_libraries(colligo_core PUBLIC fmt::fmt Threads::Threads ${CMAKE_DL_LIBS})
# GCC would copy a span with one wide load, which has to wait for the two stores that have just made it.
target_compile_options(colligo_core PRIVATE -fno-tree-slp-vectorize)
# Lets the compiler inline exported functions into each other.
target_compile_options(colligo_core PRIVATE -fno-semantic-interposition)
add_subdirectory(src)

add_library(colligo SHARED)
add_library(colligo::colligo ALIAS colligo)
target_link_libraries(colligo PRIVATE colligo_core)
target_compile_features(colligo PUBLIC cxx_std_20)
target_include_directories(colligo PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
                                          $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
set(exports ${PROJECT_SOURCE_DIR}/cmake/exports.map)
target_link_options(colligo PRIVATE LINKER:--version-script=${exports})
# OpenSSL's cleanup at exit calls into the library, so dlclose must not unload it.
target_link_options(colligo PRIVATE LINKER:-z,nodelete)
set_target_properties(colligo PROPERTIES LINK_DEPENDS ${exports} VERSION ${PROJECT_VERSION}
                                         SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})

add_subdirectory(cli)
add_subdirectory(bindings/mpi)
add_subdirectory(bindings/torch)
if(COLLIGO_PLUGINS)
  add_subdirectory(plugins)
endif()
if(COLLIGO_PYTHON)
  add_subdirectory(bindings/python)
endif()
if(COLLIGO_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
if(COLLIGO_EXAMPLES)
  add_subdirectory(examples)
  add_subdirectory(bench)
endif()
include(cmake/install.cmake)
include(cmake/unity.cmake)
