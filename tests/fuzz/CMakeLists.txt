# Only what the parsers need is compiled.
set(sources ../cli/run/cores ../cli/run/protocol bootstrap/addresses bootstrap/batch_store bootstrap/client
            bootstrap/entries bootstrap/exit_watch bootstrap/file_store bootstrap/hosts bootstrap/launchers
            bootstrap/pals bootstrap/scheduler_env bootstrap/secondary_failure bootstrap/server
            bootstrap/slow_init_warning bootstrap/socket_store bootstrap/store_address bootstrap/store_connector
            coll/hier/hierarchy coll/hier/hierarchy_reduce coll/hier/signature_exchange coll/net/alltoall coll/net/pacer
            coll/net/primitives coll/operands coll/shm/tree_barrier coll/signature comm/peer_record comm/rendezvous
            control/auth_acceptor control/congestion control/connection_manager control/connector control/endpoint
            control/event_loop control/framed_socket control/handshake control/socket control/tls_stream fault/deadlock
            fault/diagnosis fault/failure_detector fault/local_liveness fault/paxos kernels/accumulation p2p/description
            p2p/matcher p2p/protocol p2p/receive p2p/request p2p/send transport/eager_buffers transport/shm/fd_exchange
            transport/shm/heap transport/shm/numa transport/shm/remote_memory transport/shm/segment transport/tcp/frames
            transport/tcp/shared_connection transport/tcp/tcp transport/tcp/tcp_state util/block_cache util/cpu_quota
            util/descriptor util/log util/metadata util/names util/printable util/process util/rank_format util/settings
            util/threads util/wait)
list(TRANSFORM sources REPLACE ".+" "${PROJECT_SOURCE_DIR}/src/\\0.cpp")
add_library(fuzzed STATIC ${sources})
target_include_directories(fuzzed PUBLIC ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src ${PROJECT_SOURCE_DIR}/cli)
target_compile_definitions(fuzzed PRIVATE COLLIGO_VERSION="${PROJECT_VERSION}")
target_link_libraries(fuzzed PUBLIC fmt::fmt Threads::Threads PRIVATE asio::asio OpenSSL::SSL)

add_library(fuzz_entry OBJECT fuzz.cpp)
target_include_directories(fuzz_entry PUBLIC ${PROJECT_SOURCE_DIR}/tests)
target_link_libraries(fuzz_entry PUBLIC fuzzed)
add_custom_target(fuzz_tests)

# colligo_fuzzer(NAME RUNS MAX_BYTES) builds NAME.cpp, and has CTest run it that often on inputs up to that length.
function(colligo_fuzzer name runs max_bytes)
  add_executable(fuzz_${name} ${name}.cpp)
  target_link_libraries(fuzz_${name} PRIVATE fuzz_entry)
  target_link_options(fuzz_${name} PRIVATE -fsanitize=fuzzer)
  add_dependencies(fuzz_tests fuzz_${name})
  add_test(NAME fuzz_${name} COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/run $<TARGET_FILE:fuzz_${name}> ${runs} ${max_bytes})
  set_tests_properties(fuzz_${name} PROPERTIES LABELS fuzz)
endfunction()

colligo_fuzzer(handshake 3000 400)
colligo_fuzzer(packets 3000 400)
colligo_fuzzer(tcp_frames 2000 700)
colligo_fuzzer(shared_frames 10000 150)
colligo_fuzzer(collective_frames 8000 60)
colligo_fuzzer(health 15000 120)
colligo_fuzzer(launcher 30000 200)
colligo_fuzzer(store_requests 4000 200)
colligo_fuzzer(file_store 20000 100)
colligo_fuzzer(cards 30000 150)
colligo_fuzzer(host_lists 30000 100)
colligo_fuzzer(cpu_lists 10000 40)
