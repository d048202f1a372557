target_sources(colligo_core PRIVATE arguments.cpp callbacks.cpp completion.cpp courier.cpp group.cpp queue.cpp state.cpp
                                    work.cpp)
