target_sources(colligo_core PRIVATE collectives.cpp door.cpp link.cpp mailbox.cpp roster.cpp segment.cpp signature.cpp
                                    steps.cpp turn.cpp)
