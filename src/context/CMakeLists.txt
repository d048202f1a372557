target_sources(colligo_core PRIVATE backends.cpp context.cpp meeting.cpp)
