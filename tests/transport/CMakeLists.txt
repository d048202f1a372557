colligo_test(channel_test transport_rig.cpp transport_test.cpp)
# The tests that are left out need `probe`, or a descriptor from `arm`.
add_test(NAME channel_test_multiplexed COMMAND channel_test --gtest_filter=-*Probe*:*AnIdleOne*:*WhatIsDone*:*Fault*)
set_tests_properties(channel_test_multiplexed PROPERTIES ENVIRONMENT TEST_MULTIPLEXED=1)
colligo_test(ring_test ring_test.cpp LABELS asan)
colligo_test(tcp_test tcp_test.cpp LABELS asan tsan)
colligo_test(multiplexer_test multiplexer_test.cpp striping_test.cpp LABELS asan tsan)
colligo_test(many_groups_test many_groups_test.cpp)
target_link_libraries(many_groups_test PRIVATE test_support)

add_executable(fabric_job fabric_job.cpp)
target_link_libraries(fabric_job PRIVATE colligo_core test_support GTest::gtest_main)
target_compile_options(fabric_job PRIVATE -O1)
set_target_properties(fabric_job PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
