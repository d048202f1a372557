if(NOT COLLIGO_PLUGINS)
  return()
endif()

# Libraries that the tests load by path.
add_custom_target(device_libraries)
function(device_library name)
  string(MAKE_C_IDENTIFIER ${name} target)
  add_library(${target} SHARED ${ARGN})
  target_include_directories(${target} PRIVATE ${PROJECT_SOURCE_DIR}/include)
  target_link_libraries(${target} PRIVATE Threads::Threads)
  set_target_properties(${target} PROPERTIES PREFIX "" SUFFIX "" OUTPUT_NAME ${name}
                                             LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/device-libraries)
  add_dependencies(device_libraries ${target})
endfunction()

foreach(part machine nccl)
  add_library(simulated_${part} OBJECT simulated/${part}.cpp)
  target_include_directories(simulated_${part} PRIVATE ${PROJECT_SOURCE_DIR}/include)
  target_compile_options(simulated_${part} PRIVATE -O1 -fwrapv)
endforeach()
device_library(libcuda.so.1 $<TARGET_OBJECTS:simulated_machine>)
device_library(libamdhip64.so.7 $<TARGET_OBJECTS:simulated_machine>)
device_library(libnccl.so.2 $<TARGET_OBJECTS:simulated_nccl>)
device_library(librccl.so.1 $<TARGET_OBJECTS:simulated_nccl>)
target_link_libraries(libnccl_so_2 PRIVATE libcuda_so_1)
target_link_libraries(librccl_so_1 PRIVATE libamdhip64_so_7)
if(TARGET sycl::sycl)
  device_library(sycl_rig.so sycl_rig.cpp)
  target_link_libraries(sycl_rig_so PRIVATE sycl::sycl)
endif()

add_library(device_rig OBJECT rig.cpp)
target_compile_options(device_rig PRIVATE -O1)
target_link_libraries(device_rig PUBLIC test_support colligo_plugin_headers)
add_dependencies(device_rig colligo_plugins device_libraries)

colligo_test(device_test choices_test.cpp collectives_test.cpp environment_test.cpp faults_test.cpp graphs_test.cpp
             launch_order_test.cpp messages_test.cpp streams_test.cpp vendor_faults_test.cpp LABELS asan tsan)
target_link_libraries(device_test PRIVATE device_rig)

# What only the script `run` builds and starts.
add_executable(device_bench EXCLUDE_FROM_ALL bench.cpp)
add_executable(ccl_test EXCLUDE_FROM_ALL ccl_test.cpp)
foreach(program device_bench ccl_test)
  target_link_libraries(${program} PRIVATE colligo_core device_rig GTest::gtest_main)
  target_compile_options(${program} PRIVATE -O1)
  set_target_properties(${program} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
endforeach()

# HIP shares all but its table of functions with CUDA.
add_test(NAME device_test_hip COMMAND device_test --gtest_filter=*Follows*:*Refused*:*Current*:*Separate*:*Missing*:*Replay*:*MinAndMax*)
set_tests_properties(device_test_hip PROPERTIES ENVIRONMENT TEST_DEVICE=simulated-hip)
