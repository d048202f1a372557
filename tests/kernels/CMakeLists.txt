colligo_test(kernels_test reduce_test.cpp reference.cpp LABELS asan arm)
