target_sources(colligo_core PRIVATE board.cpp collectives.cpp collectives_lent.cpp door.cpp failure.cpp hands.cpp heap.cpp
                                    inquest.cpp job.cpp link.cpp loans.cpp mailbox.cpp numa.cpp party.cpp roster.cpp
                                    segment.cpp signature.cpp steps.cpp tally.cpp turn.cpp)
