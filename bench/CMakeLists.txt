# mpi_bench.cpp is built by compare.py, once for each MPI.
add_executable(footprint footprint.cpp)
target_link_libraries(footprint PRIVATE colligo::colligo)
set_target_properties(footprint PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bench)
