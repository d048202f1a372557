target_sources(colligo_core PRIVATE monitor.cpp)
