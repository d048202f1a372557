colligo_test(rendezvous_test hosts_test.cpp store_test.cpp locate_test.cpp LABELS asan tsan)
