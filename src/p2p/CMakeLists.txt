target_sources(colligo_core PRIVATE message_engine.cpp)
