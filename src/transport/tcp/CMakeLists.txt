target_sources(colligo_core PRIVATE tcp.cpp)
