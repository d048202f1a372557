# compare.py builds the other programs, each for its library or for this processor.
add_executable(footprint footprint.cpp)
target_link_libraries(footprint PRIVATE colligo::colligo)
set_target_properties(footprint PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bench)
