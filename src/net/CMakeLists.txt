target_sources(colligo_core PRIVATE transports.cpp)
