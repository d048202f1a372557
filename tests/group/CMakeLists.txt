# What also runs with ranks as threads, what needs real processes, and what is too large for a sanitizer.
colligo_test(group_test arguments_test.cpp collectives_test.cpp messages_test.cpp mismatch_test.cpp subgroups_test.cpp
             work_test.cpp LABELS asan tsan)
colligo_test(process_test faults_test.cpp init_test.cpp LABELS asan)
colligo_test(scale_test scale_test.cpp)
foreach(test group_test process_test scale_test)
  target_link_libraries(${test} PRIVATE test_support)
endforeach()
