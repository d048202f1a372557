target_sources(colligo_core PRIVATE mismatch.cpp op_monitor.cpp signature.cpp)
