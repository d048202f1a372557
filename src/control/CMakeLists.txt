target_sources(colligo_core PRIVATE auth_acceptor.cpp congestion.cpp connection_manager.cpp connector.cpp endpoint.cpp
                                    event_loop.cpp framed_socket.cpp handshake.cpp rpc_connection.cpp rpc_fanout.cpp
                                    rpc_pool.cpp rpc_server.cpp socket.cpp tls_stream.cpp)
target_link_libraries(colligo_core PRIVATE asio::asio OpenSSL::SSL)
# Asio would otherwise export its symbols, and share them with any other version in the process.
set_source_files_properties(event_loop.cpp TARGET_DIRECTORY colligo_core
                            PROPERTIES COMPILE_DEFINITIONS ASIO_DISABLE_VISIBILITY)
