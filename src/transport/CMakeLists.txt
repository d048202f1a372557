target_sources(colligo_core PRIVATE eager_buffers.cpp plugins.cpp)
