add_executable(colligo_command cores.cpp job.cpp main.cpp processes.cpp relay.cpp spawn.cpp supervisor.cpp)
target_sources(colligo_command PRIVATE bench.cpp bench_pattern.cpp bench_plan.cpp bench_workload.cpp)
set_target_properties(colligo_command PROPERTIES OUTPUT_NAME colligo)
target_link_libraries(colligo_command PRIVATE colligo_core CLI11::CLI11)
set_source_files_properties(main.cpp PROPERTIES COMPILE_OPTIONS -O1) # It runs once, and takes long to compile.
install(TARGETS colligo_command)
