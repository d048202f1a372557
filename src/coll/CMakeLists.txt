target_sources(colligo_core PRIVATE mismatch.cpp op_monitor.cpp operands.cpp signature.cpp)
