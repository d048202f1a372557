target_sources(colligo_core PRIVATE description.cpp matcher.cpp message_engine.cpp protocol.cpp receive.cpp
                                    request.cpp request_monitor.cpp send.cpp)
