target_sources(colligo_core PRIVATE fd_exchange.cpp heap.cpp numa.cpp remote_memory.cpp segment.cpp)
