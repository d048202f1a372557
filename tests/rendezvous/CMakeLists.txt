colligo_test(rendezvous_test store_test.cpp locate_test.cpp LABELS asan tsan)
