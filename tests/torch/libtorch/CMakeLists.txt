# Builds as a user's program does, against an installed Colligo.
cmake_minimum_required(VERSION 3.25)
project(libtorch_programs LANGUAGES CXX)

find_package(colligo REQUIRED)

# `find_package(Torch)` would do, but for a CUDA build of torch it insists on the matching toolkit.
find_path(TORCH_INCLUDE_DIR ATen/ATen.h REQUIRED)
find_library(TORCH_CPU torch_cpu REQUIRED)
find_library(C10 c10 REQUIRED)

add_compile_options(-Wall -Wextra -Wshadow -Werror)
include_directories(SYSTEM ${TORCH_INCLUDE_DIR})

# A library, so that two programs compile the adapter once.
add_library(adapter STATIC)
target_link_libraries(adapter PRIVATE colligo::torch PUBLIC colligo::colligo ${TORCH_CPU} ${C10})

add_executable(queued_calls queued_calls.cpp)
target_link_libraries(queued_calls PRIVATE adapter)

add_executable(stream_order stream_order.cpp)
target_link_libraries(stream_order PRIVATE adapter ${SIMULATED_CUDA})
