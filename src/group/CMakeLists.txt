target_sources(colligo_core PRIVATE arguments.cpp callbacks.cpp coalesced.cpp completion.cpp council.cpp courier.cpp
                                    forming.cpp group.cpp hierarchy.cpp hierarchy_reduce.cpp mismatch.cpp network.cpp
                                    opening.cpp queue.cpp recovery.cpp state.cpp work.cpp)
