target_sources(
    colligo_core PRIVATE adapter.cpp vendor_comm.cpp exit.cpp memory.cpp plugins.cpp routes.cpp staging.cpp watchdog.cpp)
