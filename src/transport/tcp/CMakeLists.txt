target_sources(colligo_core PRIVATE frames.cpp multiplexer.cpp shared_connection.cpp tcp.cpp)
