target_sources(colligo_core PRIVATE entry.cpp journal.cpp timeline.cpp)
