# Compiles as one unity file the sources that a target has in one folder, because most of a file's time goes to the
# headers that they share. Their private names must therefore differ. -DCMAKE_UNITY_BUILD=OFF compiles each file alone.
#
# CMake leaves out a file that has its own options or definitions, or the property SKIP_UNITY_BUILD_INCLUSION.
if(DEFINED CMAKE_UNITY_BUILD AND NOT CMAKE_UNITY_BUILD)
  return()
endif()

function(colligo_unite_target target)
  get_target_property(home ${target} SOURCE_DIR)
  get_target_property(sources ${target} SOURCES)
  list(FILTER sources INCLUDE REGEX "\\.cpp$")
  list(LENGTH sources count)
  if(count LESS 2)
    return()
  endif()
  set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
  foreach(source IN LISTS sources)
    cmake_path(ABSOLUTE_PATH source BASE_DIRECTORY ${home} NORMALIZE)
    # Each folder is one unity group, except for:
    # - Files with a `gnu::flatten` function. It would inline code from the whole folder, which takes GCC many minutes.
    # - Files that include <linux/tcp.h>, which conflicts with <netinet/tcp.h>.
    # - Files that a CMakeLists.txt has already given a UNITY_GROUP. They keep it.
    file(STRINGS ${source} alone REGEX "gnu::flatten|#include <linux/tcp.h>")
    get_source_file_property(group ${source} TARGET_DIRECTORY ${target} UNITY_GROUP)
    if(alone OR group)
      continue()
    endif()
    cmake_path(GET source PARENT_PATH folder)
    cmake_path(RELATIVE_PATH folder BASE_DIRECTORY ${PROJECT_SOURCE_DIR})
    string(MAKE_C_IDENTIFIER ${folder} group)
    set_source_files_properties(${source} TARGET_DIRECTORY ${target} PROPERTIES UNITY_GROUP ${group})
  endforeach()
endfunction()

function(colligo_unite_directory directory)
  get_directory_property(targets DIRECTORY ${directory} BUILDSYSTEM_TARGETS)
  foreach(target IN LISTS targets)
    colligo_unite_target(${target})
  endforeach()
  get_directory_property(children DIRECTORY ${directory} SUBDIRECTORIES)
  list(REMOVE_ITEM children ${PROJECT_SOURCE_DIR}/tests/device) # Its files have private names in common.
  foreach(child IN LISTS children)
    colligo_unite_directory(${child})
  endforeach()
endfunction()

colligo_unite_directory(${PROJECT_SOURCE_DIR})
