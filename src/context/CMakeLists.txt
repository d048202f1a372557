target_sources(colligo_core PRIVATE backends.cpp census.cpp context.cpp departure.cpp meeting.cpp office.cpp status.cpp
                                    warnings.cpp)
