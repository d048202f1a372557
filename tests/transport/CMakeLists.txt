colligo_test(channel_test transport_rig.cpp transport_test.cpp)
colligo_test(tcp_test tcp_test.cpp LABELS asan tsan)

add_executable(fabric_job fabric_job.cpp)
target_link_libraries(fabric_job PRIVATE colligo_core test_support GTest::gtest_main)
target_compile_options(fabric_job PRIVATE -O1)
set_target_properties(fabric_job PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
