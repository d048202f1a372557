add_library(test_support STATIC ranks.cpp scenario.cpp ../kernels/reference.cpp)
target_include_directories(test_support PUBLIC ${PROJECT_SOURCE_DIR}/tests)
target_link_libraries(test_support PUBLIC colligo_core GTest::gmock)
target_compile_options(test_support PRIVATE -O2)
