target_sources(colligo_core PRIVATE adapter.cpp exit.cpp launch_order.cpp memory.cpp messages.cpp pinned_block.cpp
                                    plugins.cpp routes.cpp staged_message.cpp staging.cpp vendor_comm.cpp watchdog.cpp)
