# What the aarch64 tests use in place of libraries for that architecture, which apt would need a second one to install.
# The cross compiler finds the headers in /usr/include by itself.
add_library(hwy::hwy INTERFACE IMPORTED)

add_library(arm_stand_ins STATIC ${CMAKE_CURRENT_LIST_DIR}/fmt.cpp ${CMAKE_CURRENT_LIST_DIR}/mutex.cpp)
target_link_options(arm_stand_ins INTERFACE LINKER:--wrap=pthread_mutexattr_setrobust)
set_target_properties(arm_stand_ins PROPERTIES CXX_STANDARD 20 POSITION_INDEPENDENT_CODE ON)
add_library(fmt::fmt ALIAS arm_stand_ins)
