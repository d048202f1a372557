target_sources(colligo_core PRIVATE alltoall.cpp primitives.cpp)
