target_sources(colligo_core PRIVATE agreement.cpp diagnosis.cpp monitor.cpp)
