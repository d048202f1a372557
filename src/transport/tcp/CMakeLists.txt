target_sources(colligo_core PRIVATE balancer.cpp frames.cpp multiplexer.cpp paths.cpp shared_connection.cpp striping.cpp
                                    tcp.cpp tcp_state.cpp)
# It needs <linux/tcp.h>, which clashes with <netinet/tcp.h>.
set_source_files_properties(tcp_state.cpp TARGET_DIRECTORY colligo_core PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
