target_sources(colligo_core PRIVATE board.cpp collectives.cpp door.cpp failure.cpp heap.cpp inquest.cpp job.cpp
                                    link.cpp mailbox.cpp party.cpp roster.cpp segment.cpp signature.cpp steps.cpp
                                    turn.cpp)
