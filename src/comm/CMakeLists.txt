target_sources(colligo_core PRIVATE arguments.cpp backends.cpp binding_support.cpp buffer_claims.cpp callbacks.cpp
                                    coalesced.cpp communicator.cpp completion.cpp create.cpp fabric_probe.cpp group.cpp
                                    list_relay.cpp messages.cpp peer_record.cpp point_to_point.cpp progress_engine.cpp
                                    queue.cpp recovery.cpp rendezvous.cpp runtime.cpp scan.cpp share_segment.cpp
                                    transport_selector.cpp unseen_error.cpp waiter.cpp warnings.cpp work.cpp)
