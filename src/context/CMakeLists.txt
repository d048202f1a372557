target_sources(colligo_core PRIVATE context.cpp meeting.cpp)
