colligo_test(health_test diagnosis_test.cpp monitor_test.cpp LABELS asan)
colligo_test(agreement_test agreement_test.cpp)
