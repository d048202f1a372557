colligo_test(health_test deadlock_test.cpp diagnosis_test.cpp failure_detector_test.cpp LABELS asan)
colligo_test(agreement_test paxos_test.cpp)
target_compile_options(agreement_test PRIVATE -O2) # This one takes longer to run than to compile.
