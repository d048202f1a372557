# Only what the parsers need is compiled.
set(sources p2p/matcher p2p/protocol p2p/receive p2p/send util/block_cache util/wait
            util/descriptor util/names util/process util/rank_format util/settings control/connection_manager
            control/auth_acceptor control/connector control/endpoint control/event_loop control/framed_socket
            control/handshake control/socket control/tls_stream bootstrap/client bootstrap/entries bootstrap/file_store
            bootstrap/hosts bootstrap/server transport/eager_buffers transport/tcp/tcp fault/diagnosis
            fault/failure_detector fault/paxos comm/rendezvous ../cli/run/cores ../cli/run/protocol
            transport/tcp/frames transport/tcp/shared_connection coll/signature coll/net/alltoall coll/net/primitives
            coll/hier/hierarchy coll/hier/hierarchy_reduce coll/hier/signature_exchange coll/shm/tree_barrier
            kernels/accumulation p2p/description p2p/request util/metadata util/printable comm/peer_record
            coll/net/pacer bootstrap/batch_store)
list(TRANSFORM sources REPLACE ".+" "${PROJECT_SOURCE_DIR}/src/\\0.cpp")
add_library(fuzzed STATIC ${sources})
target_include_directories(fuzzed PUBLIC ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src ${PROJECT_SOURCE_DIR}/cli)
target_compile_definitions(fuzzed PRIVATE COLLIGO_VERSION="${PROJECT_VERSION}")
target_link_libraries(fuzzed PUBLIC fmt::fmt Threads::Threads PRIVATE asio::asio OpenSSL::SSL)

add_library(fuzz_entry OBJECT fuzz.cpp)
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
