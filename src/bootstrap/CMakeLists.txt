target_sources(colligo_core PRIVATE addresses.cpp client.cpp entries.cpp file_store.cpp hosts.cpp launchers.cpp mpi.cpp
                                    placement.cpp scheduler_env.cpp secondary_failure.cpp server.cpp socket_store.cpp
                                    store_address.cpp store_connector.cpp)
