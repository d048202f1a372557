# Lays out python/ in the build tree like an installed wheel, but with symlinks, so that edits need no install.
set(site ${PROJECT_BINARY_DIR}/python)
file(GLOB stale ${site}/*.dist-info ${site}/colligo/*)
list(FILTER stale EXCLUDE REGEX "\\.so$")
if(stale)
  file(REMOVE_RECURSE ${stale})
endif()
set_target_properties(colligo_python PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${site}/colligo)

function(colligo_link_files from to)
  list(TRANSFORM ARGN PREPEND ${from}/)
  file(GLOB_RECURSE files CONFIGURE_DEPENDS RELATIVE ${from} ${ARGN})
  foreach(file IN LISTS files)
    get_filename_component(folder ${to}/${file} DIRECTORY)
    file(MAKE_DIRECTORY ${folder})
    file(CREATE_LINK ${from}/${file} ${to}/${file} SYMBOLIC)
  endforeach()
endfunction()

colligo_link_files(${CMAKE_CURRENT_SOURCE_DIR}/colligo ${site}/colligo *.py *.pyi py.typed)
colligo_link_files(${PROJECT_SOURCE_DIR}/bindings/torch ${site}/colligo/torch/src *.cpp *.hpp)
file(CREATE_LINK ${PROJECT_SOURCE_DIR}/include ${site}/colligo/include SYMBOLIC)
file(CREATE_LINK ${CMAKE_LIBRARY_OUTPUT_DIRECTORY} ${site}/colligo/lib SYMBOLIC)
file(CREATE_LINK ${CMAKE_RUNTIME_OUTPUT_DIRECTORY} ${site}/colligo/bin SYMBOLIC)

# Torch finds the backend through the entry points in the metadata.
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/pyproject.toml)
execute_process(
  COMMAND ${Python_EXECUTABLE} -c
          "import sys, scikit_build_core.build as backend; backend.prepare_metadata_for_build_wheel(sys.argv[1])" ${site}
  WORKING_DIRECTORY ${PROJECT_SOURCE_DIR} OUTPUT_QUIET COMMAND_ERROR_IS_FATAL ANY)

# `cmake --build build --target develop` points the Python environment at that layout, with the `colligo` command.
file(WRITE ${CMAKE_CURRENT_BINARY_DIR}/colligo.pth "${site}\n")
file(GENERATE OUTPUT colligo CONTENT "#!/bin/sh\nexec \"${Python_EXECUTABLE}\" -m colligo \"$@\"\n"
     FILE_PERMISSIONS OWNER_READ OWNER_WRITE OWNER_EXECUTE GROUP_READ GROUP_EXECUTE WORLD_READ WORLD_EXECUTE)
get_filename_component(scripts ${Python_EXECUTABLE} DIRECTORY)
add_custom_target(develop COMMAND ${CMAKE_COMMAND} -E copy colligo.pth ${Python_SITEARCH}
                          COMMAND ${CMAKE_COMMAND} -E copy colligo ${scripts} VERBATIM)
