target_sources(colligo_core PRIVATE backends.cpp context.cpp departure.cpp meeting.cpp)
