target_sources(colligo_core PRIVATE entry.cpp flight_recorder.cpp trace_writer.cpp)
