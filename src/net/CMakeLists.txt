target_sources(colligo_core PRIVATE canvass.cpp clerk.cpp errand.cpp heartbeat.cpp letters.cpp personal.cpp port.cpp
                                    socket.cpp switchboard.cpp tcp.cpp transports.cpp)
