target_sources(colligo_core PRIVATE agree.cpp ancestor_probe.cpp comm_state.cpp control_service.cpp diagnosis.cpp failure.cpp
                                    failure_detector.cpp finalize_guard.cpp hang_detector.cpp heartbeat.cpp
                                    local_liveness.cpp paxos.cpp peer_table.cpp rank_map.cpp status.cpp
                                    status_collector.cpp status_registry.cpp)
target_sources(colligo_core PRIVATE activity_registry.cpp deadlock.cpp deadlock_detector.cpp peer_query.cpp
                                    round_trips.cpp wait_text.cpp)
