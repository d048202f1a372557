# colligo_test(NAME SOURCES... [LABELS asan tsan arm]) builds one GoogleTest program that sees the library's internals.
# The labels name the heavier suites that run it.
function(colligo_test name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" LABELS)
  add_executable(${name} ${arg_UNPARSED_ARGUMENTS})
  target_include_directories(${name} PRIVATE ${PROJECT_SOURCE_DIR}/tests)
  target_link_libraries(${name} PRIVATE colligo_core GTest::gmock GTest::gtest_main)
  target_compile_options(${name} PRIVATE -O1) # Tests take longer to compile than to run.
  set_target_properties(${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
  add_test(NAME ${name} COMMAND ${name})
  set_tests_properties(${name} PROPERTIES LABELS "${arg_LABELS}")
  foreach(label IN LISTS arg_LABELS)
    add_dependencies(${label}_tests ${name})
  endforeach()
endfunction()

if(COLLIGO_SANITIZE MATCHES fuzzer)
  add_subdirectory(fuzz)
  return()
endif()

add_custom_target(asan_tests)
add_custom_target(tsan_tests)
add_custom_target(arm_tests)

foreach(folder support trace kernels control bootstrap fault transport comm device cli chaos)
  add_subdirectory(${folder})
endforeach()
