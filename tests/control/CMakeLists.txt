colligo_test(control_test connector_test.cpp event_loop_test.cpp framed_socket_test.cpp LABELS asan tsan)
