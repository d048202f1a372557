target_sources(colligo_core PRIVATE adapter.cpp communicator.cpp memory.cpp plugins.cpp routes.cpp staging.cpp vigil.cpp)
