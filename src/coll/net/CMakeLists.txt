target_sources(colligo_core PRIVATE alltoall.cpp pacer.cpp primitives.cpp)
