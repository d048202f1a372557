find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir OUTPUT_VARIABLE nanobind_ROOT
                OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
find_package(nanobind CONFIG REQUIRED)

nanobind_add_module(colligo_python NOMINSIZE NB_SUPPRESS_WARNINGS NB_DOMAIN colligo src/call.cpp src/group.cpp
                    src/interpreter.cpp src/buffer_views.cpp src/module.cpp src/store.cpp src/values.cpp
                    src/in_flight.cpp src/layout.cpp src/messages.cpp)
target_link_libraries(colligo_python PRIVATE colligo::colligo)
set_target_properties(colligo_python PROPERTIES OUTPUT_NAME _core)
target_compile_options(nanobind-static PRIVATE -w)

if(SKBUILD)
  include(wheel.cmake)
else()
  include(develop.cmake)
endif()
