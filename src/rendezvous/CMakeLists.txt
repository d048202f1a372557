target_sources(colligo_core PRIVATE addresses.cpp batch.cpp bystander.cpp client.cpp dialer.cpp endpoint.cpp entries.cpp
                                    file_store.cpp handshake.cpp hosts.cpp launchers.cpp mpi.cpp placement.cpp
                                    server.cpp socket_store.cpp venue.cpp)
target_link_libraries(colligo_core PRIVATE asio::asio)
# Asio would otherwise export its symbols, and share them with any other version in the process.
set_source_files_properties(server.cpp TARGET_DIRECTORY colligo_core
                            PROPERTIES COMPILE_DEFINITIONS ASIO_DISABLE_VISIBILITY)
