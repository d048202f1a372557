add_executable(colligo_command run/agent.cpp run/connect_agents.cpp run/cores.cpp run/guard.cpp run/io_forwarder.cpp
                               run/input_forwarder.cpp
                               run/job.cpp run/launch_methods.cpp run/local_ranks.cpp run/plan.cpp run/processes.cpp
                               run/protocol.cpp run/recovery.cpp run/remote_ranks.cpp run/spawner.cpp
                               run/supervisor.cpp)
target_sources(colligo_command PRIVATE bench/bench.cpp bench/pattern.cpp bench/plan.cpp bench/workload.cpp)
set_target_properties(colligo_command PROPERTIES OUTPUT_NAME colligo)
target_link_libraries(colligo_command PRIVATE colligo_core command_tools)
install(TARGETS colligo_command)

# The argument parser and the tools that observe a job. They take long to compile, and no job waits for them.
add_library(command_tools OBJECT json.cpp main.cpp doctor/doctor.cpp doctor/host.cpp mpiexec/library.cpp
                                 mpiexec/options.cpp run/command_line.cpp status/json.cpp status/status.cpp
                                 status/text.cpp trace/clocks.cpp trace/events.cpp trace/reader.cpp trace/summary.cpp
                                 trace/trace.cpp trace/waits.cpp)
target_include_directories(command_tools PUBLIC .)
target_compile_options(command_tools PRIVATE -O1)
target_link_libraries(command_tools PUBLIC colligo_core CLI11::CLI11 nlohmann_json::nlohmann_json)
