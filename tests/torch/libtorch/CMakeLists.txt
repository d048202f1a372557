# Builds as a user's program does, against an installed Colligo.
cmake_minimum_required(VERSION 3.25)
project(queued_calls LANGUAGES CXX)

find_package(colligo REQUIRED)

# `find_package(Torch)` would do, but for a CUDA build of torch it insists on the matching toolkit.
find_path(TORCH_INCLUDE_DIR ATen/ATen.h REQUIRED)
find_library(TORCH_CPU torch_cpu REQUIRED)
find_library(C10 c10 REQUIRED)

add_executable(queued_calls queued_calls.cpp)
target_include_directories(queued_calls SYSTEM PRIVATE ${TORCH_INCLUDE_DIR})
target_link_libraries(queued_calls PRIVATE colligo::torch ${TORCH_CPU} ${C10})
target_compile_options(queued_calls PRIVATE -Wall -Wextra -Wshadow -Werror)
