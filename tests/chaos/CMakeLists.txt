add_executable(chaos_rank rank.cpp)
target_link_libraries(chaos_rank PRIVATE colligo_core test_support)
target_compile_options(chaos_rank PRIVATE -O1)
set_target_properties(chaos_rank PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
