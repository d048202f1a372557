# Each layer depends only on those before it.
foreach(layer util trace kernels control bootstrap transport transport/shm transport/tcp fault p2p coll coll/shm
              coll/net coll/hier device comm)
  add_subdirectory(${layer})
endforeach()

# Compile the fast path of short messages as one translation unit, so that its `gnu::flatten` functions can inline all
# of it. In these files, mark a function `gnu::noinline` if short messages do not need it.
set_source_files_properties(
  comm/arguments.cpp comm/buffer_claims.cpp comm/completion.cpp comm/messages.cpp comm/point_to_point.cpp comm/work.cpp
  device/memory.cpp p2p/matcher.cpp p2p/message_engine.cpp p2p/protocol.cpp p2p/receive.cpp p2p/send.cpp
  util/block_cache.cpp TARGET_DIRECTORY colligo_core PROPERTIES UNITY_GROUP message_path)
