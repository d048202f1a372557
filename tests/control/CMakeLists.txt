colligo_test(control_test connector_test.cpp event_loop_test.cpp framed_socket_test.cpp rpc_test.cpp
             tls_stream_test.cpp LABELS asan tsan)
target_link_libraries(control_test PRIVATE OpenSSL::SSL)
