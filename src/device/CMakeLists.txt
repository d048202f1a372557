target_sources(
    colligo_core PRIVATE adapter.cpp communicator.cpp exit.cpp memory.cpp plugins.cpp routes.cpp staging.cpp vigil.cpp)
