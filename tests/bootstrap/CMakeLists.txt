colligo_test(rendezvous_test handshake_test.cpp cpu_quota_test.cpp hosts_test.cpp store_test.cpp locate_test.cpp LABELS asan tsan)
