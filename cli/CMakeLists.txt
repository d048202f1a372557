add_executable(colligo_command agent.cpp cores.cpp crew.cpp fleet.cpp guard.cpp job.cpp muster.cpp plan.cpp
                               processes.cpp protocol.cpp recovery.cpp relay.cpp spawner.cpp starters.cpp
                               supervisor.cpp)
target_sources(colligo_command PRIVATE bench.cpp bench_pattern.cpp bench_plan.cpp bench_workload.cpp)
set_target_properties(colligo_command PROPERTIES OUTPUT_NAME colligo)
target_link_libraries(colligo_command PRIVATE colligo_core command_tools)
install(TARGETS colligo_command)

# The argument parser and the tools that observe a job. They take long to compile, and no job waits for them.
add_library(command_tools OBJECT doctor.cpp doctor_host.cpp json.cpp main.cpp status.cpp status_json.cpp status_text.cpp
                                 trace.cpp trace_clocks.cpp trace_events.cpp trace_reader.cpp trace_summary.cpp
                                 trace_waits.cpp)
target_compile_options(command_tools PRIVATE -O1)
target_link_libraries(command_tools PUBLIC colligo_core CLI11::CLI11 nlohmann_json::nlohmann_json)
