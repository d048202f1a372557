colligo_test(journal_test flight_recorder_test.cpp LABELS asan tsan)
target_link_libraries(journal_test PRIVATE test_support)

# What the Python tests observe.
add_executable(actor actor.cpp)
target_link_libraries(actor PRIVATE colligo::colligo)
target_compile_options(actor PRIVATE -O1)
set_target_properties(actor PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
