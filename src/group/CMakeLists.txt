target_sources(colligo_core PRIVATE arguments.cpp callbacks.cpp completion.cpp courier.cpp forming.cpp group.cpp
                                    hierarchy.cpp hierarchy_reduce.cpp mismatch.cpp network.cpp opening.cpp queue.cpp
                                    state.cpp work.cpp)
