# What also runs with ranks as threads, what needs real processes, and what is too large for a sanitizer.
colligo_test(group_test arguments_test.cpp coalesced_test.cpp collectives_test.cpp labels_test.cpp
             matching_test.cpp message_options_test.cpp messages_test.cpp metadata_test.cpp
             mismatch_test.cpp order_test.cpp shared_engine_test.cpp subgroups_test.cpp scan_test.cpp work_test.cpp
             LABELS asan tsan arm)
colligo_test(process_test allocate_test.cpp blame_test.cpp faults_test.cpp init_test.cpp large_host_test.cpp
             recovery_test.cpp rendezvous_test.cpp single_copy_test.cpp standard_streams_test.cpp LABELS asan)
colligo_test(scale_test scale_test.cpp)
set_tests_properties(scale_test PROPERTIES RUN_SERIAL ON) # Its many ranks would starve tests that have short timeouts.
foreach(test group_test process_test scale_test)
  target_link_libraries(${test} PRIVATE test_support)
endforeach()

colligo_test(simulation_test simulation.cpp simulation_test.cpp)
colligo_test(control_simulation_test control_simulation_test.cpp shrink_simulation.cpp startup_simulation.cpp)

# The same suites with the ranks on pretend hosts. The property tests take fewer rank counts, for time.
foreach(hosts 0,0,1,1 0,1,2,3,4,5,6,7,8)
  add_test(NAME group_test_on_${hosts} COMMAND group_test --gtest_filter=-Ranks.*/1:Ranks.*/2:Ranks.*/4:Ranks.*/6:Ranks.*/7:Ranks.*/8:*OfAnyShape)
  add_test(NAME faults_test_on_${hosts} COMMAND process_test --gtest_filter=Faults.*)
  set_tests_properties(group_test_on_${hosts} faults_test_on_${hosts} PROPERTIES ENVIRONMENT TEST_HOSTS=${hosts})
endforeach()
set_tests_properties(group_test_on_0,0,1,1 PROPERTIES LABELS "asan;tsan")
set_tests_properties(faults_test_on_0,0,1,1 PROPERTIES LABELS asan)
add_test(NAME recovery_test_on_0,0,1,2,2 COMMAND process_test --gtest_filter=Blame.*:Recovery.*)
set_tests_properties(recovery_test_on_0,0,1,2,2 PROPERTIES ENVIRONMENT TEST_HOSTS=0,0,1,2,2 LABELS asan)

# It mostly sleeps, so it has a program of its own, which runs beside the others.
colligo_test(deadlock_test deadlock_test.cpp LABELS asan)
target_link_libraries(deadlock_test PRIVATE test_support)
add_test(NAME deadlock_test_on_0,1,1 COMMAND deadlock_test --gtest_filter=Cycles/*:Deadlocks.*)
set_tests_properties(deadlock_test_on_0,1,1 PROPERTIES ENVIRONMENT TEST_HOSTS=0,1,1)
