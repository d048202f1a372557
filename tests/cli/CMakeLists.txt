colligo_test(cores_test cores_test.cpp ${PROJECT_SOURCE_DIR}/cli/cores.cpp)
target_include_directories(cores_test PRIVATE ${PROJECT_SOURCE_DIR}/cli)

# What the Python tests start under each launcher.
add_executable(init_again init_again.cpp)
target_link_libraries(init_again PRIVATE colligo::colligo)
set_target_properties(init_again PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
