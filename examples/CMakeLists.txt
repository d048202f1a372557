# Each example checks its own results, so running it is a test.
function(colligo_example name)
  add_executable(${name} ${name}.cpp)
  target_link_libraries(${name} PRIVATE colligo::colligo)
  set_target_properties(${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/examples)
  foreach(ranks IN LISTS ARGN)
    add_test(NAME example_${name}_${ranks} COMMAND colligo_command run -n ${ranks} $<TARGET_FILE:${name}>)
  endforeach()
endfunction()

colligo_example(hello 1 2)
colligo_example(tour 3)
colligo_example(heat 1 2 5)
