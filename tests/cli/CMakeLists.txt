colligo_test(cores_test cores_test.cpp ${PROJECT_SOURCE_DIR}/cli/run/cores.cpp)
target_include_directories(cores_test PRIVATE ${PROJECT_SOURCE_DIR}/cli)

# What the Python tests start under each launcher.
foreach(program init_again desert regrow)
  add_executable(${program} ${program}.cpp)
  target_link_libraries(${program} PRIVATE colligo::colligo)
  set_target_properties(${program} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
endforeach()

add_executable(keep_linking keep_linking.cpp)
target_link_libraries(keep_linking PRIVATE colligo_core)
set_target_properties(keep_linking PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)

colligo_test(bench_test bench_test.cpp ${PROJECT_SOURCE_DIR}/cli/bench/pattern.cpp
             ${PROJECT_SOURCE_DIR}/cli/bench/workload.cpp LABELS asan)
target_include_directories(bench_test PRIVATE ${PROJECT_SOURCE_DIR}/cli)
target_link_libraries(bench_test PRIVATE test_support)
