target_sources(colligo_core PRIVATE addresses.cpp client.cpp entries.cpp file_store.cpp hosts.cpp launchers.cpp mpi.cpp
                                    placement.cpp scheduler_env.cpp secondary_failure.cpp server.cpp socket_store.cpp
                                    store_address.cpp store_connector.cpp)
target_sources(colligo_core PRIVATE exit_watch.cpp program.cpp slow_init_warning.cpp)
target_link_libraries(colligo_core PRIVATE asio::asio)
# Asio would otherwise export its symbols, and share them with any other version in the process.
set_source_files_properties(server.cpp TARGET_DIRECTORY colligo_core
                            PROPERTIES COMPILE_DEFINITIONS ASIO_DISABLE_VISIBILITY)
