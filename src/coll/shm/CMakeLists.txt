target_sources(colligo_core PRIVATE collectives.cpp collectives_zero_copy.cpp copy_engine.cpp primitives.cpp
                                    registered_buffers.cpp tree_barrier.cpp)
