add_executable(colligo_command agent.cpp cores.cpp crew.cpp fleet.cpp guard.cpp job.cpp main.cpp muster.cpp plan.cpp
                               processes.cpp protocol.cpp recovery.cpp relay.cpp spawner.cpp starters.cpp
                               supervisor.cpp)
target_sources(colligo_command PRIVATE bench.cpp bench_pattern.cpp bench_plan.cpp bench_workload.cpp)
set(observing doctor.cpp doctor_host.cpp json.cpp status.cpp status_json.cpp status_text.cpp trace.cpp
              trace_clocks.cpp trace_events.cpp trace_reader.cpp trace_summary.cpp trace_waits.cpp)
target_sources(colligo_command PRIVATE ${observing})
set_source_files_properties(${observing} PROPERTIES COMPILE_OPTIONS -O1) # No job waits for them.
set_target_properties(colligo_command PROPERTIES OUTPUT_NAME colligo)
target_link_libraries(colligo_command PRIVATE colligo_core CLI11::CLI11 nlohmann_json::nlohmann_json)
set_source_files_properties(main.cpp PROPERTIES COMPILE_OPTIONS -O1) # It runs once, and takes long to compile.
install(TARGETS colligo_command)
