target_sources(colligo_core PRIVATE balancer.cpp frames.cpp multiplexer.cpp paths.cpp shared_connection.cpp striping.cpp
                                    tcp.cpp tcp_state.cpp)
