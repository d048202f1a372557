target_sources(colligo_core PRIVATE hierarchy.cpp hierarchy_reduce.cpp signature_exchange.cpp)
