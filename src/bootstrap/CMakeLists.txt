target_sources(colligo_core PRIVATE addresses.cpp batch_store.cpp cards.cpp client.cpp entries.cpp exit_watch.cpp
                                    file_store.cpp hosts.cpp launchers.cpp mpi.cpp pals.cpp placement.cpp program.cpp
                                    scheduler_env.cpp secondary_failure.cpp server.cpp slow_init_warning.cpp
                                    socket_store.cpp store_address.cpp store_connector.cpp)
