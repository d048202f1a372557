target_sources(colligo_core PRIVATE connection_manager.cpp endpoint.cpp handshake.cpp rpc_connection.cpp rpc_fanout.cpp
                                    rpc_server.cpp socket.cpp)
