colligo_test(health_test monitor_test.cpp LABELS asan)
