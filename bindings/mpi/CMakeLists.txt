# Colligo as an MPI library, in the folder colligo/mpi beside the plugins. Programs load libmpi.so.12 by that name or
# through libmpich.so.12, and its first call loads the implementation.
add_library(mpi_implementation MODULE attributes.cpp collectives.cpp communicators.cpp constructors.cpp datatypes.cpp
                                      environment.cpp errors.cpp functions.cpp groups.cpp info.cpp messages.cpp
                                      neighborhoods.cpp operators.cpp packing.cpp requests.cpp send_buffer.cpp
                                      signature.cpp status.cpp topologies.cpp)
target_link_libraries(mpi_implementation PRIVATE colligo::colligo fmt::fmt)
# As in the core, wide copies of values that were just stored in parts would stall.
target_compile_options(mpi_implementation PRIVATE -O2 -fno-tree-slp-vectorize)
set_target_properties(mpi_implementation PROPERTIES PREFIX "" OUTPUT_NAME implementation INSTALL_RPATH $ORIGIN/../..)

add_library(mpi SHARED libmpi.cpp)
add_dependencies(mpi mpi_implementation)
target_compile_definitions(mpi PRIVATE COLLIGO_MPI_IMPLEMENTATION="$<TARGET_FILE_NAME:mpi_implementation>")
target_compile_options(mpi PRIVATE -O2)
target_link_libraries(mpi PRIVATE ${CMAKE_DL_LIBS})
target_link_options(mpi PRIVATE LINKER:--as-needed)

# A library of its own and not a link, so that preloading it claims its name, whatever a program's RPATH holds.
add_library(mpich SHARED libmpich.cpp)
target_link_libraries(mpich PRIVATE -Wl,--push-state,--no-as-needed mpi -Wl,--pop-state)
target_link_options(mpich PRIVATE LINKER:--as-needed)
set_target_properties(mpich PROPERTIES INSTALL_RPATH $ORIGIN BUILD_WITH_INSTALL_RPATH ON)

set_target_properties(mpi mpich PROPERTIES SOVERSION 12)
set_target_properties(mpi mpich mpi_implementation PROPERTIES LIBRARY_OUTPUT_DIRECTORY
                                                              ${CMAKE_LIBRARY_OUTPUT_DIRECTORY}/colligo/mpi)

set(folder ${CMAKE_INSTALL_LIBDIR}/colligo/mpi)
if(SKBUILD) # A wheel cannot hold links. Through libmpi.so, programs only open the library, for which libmpich serves.
  install(TARGETS mpi mpich mpi_implementation LIBRARY DESTINATION ${folder} NAMELINK_SKIP)
  install(FILES $<TARGET_FILE:mpich> DESTINATION ${folder} RENAME libmpi.so)
else()
  install(TARGETS mpi mpich mpi_implementation LIBRARY DESTINATION ${folder})
endif()
