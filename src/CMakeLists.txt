# Each layer depends only on those before it.
foreach(layer util trace kernels control bootstrap transport transport/shm transport/tcp fault p2p coll coll/shm
              coll/net coll/hier device comm)
  add_subdirectory(${layer})
endforeach()

# The files that a short message passes through are compiled as one, so that the functions which are marked
# `gnu::flatten` can inline its whole path. What short messages do not need is marked `gnu::noinline` there.
set_source_files_properties(
  comm/arguments.cpp comm/buffer_claims.cpp comm/completion.cpp comm/messages.cpp comm/point_to_point.cpp comm/work.cpp
  device/memory.cpp p2p/matcher.cpp p2p/message_engine.cpp p2p/protocol.cpp p2p/receive.cpp p2p/send.cpp
  util/block_cache.cpp TARGET_DIRECTORY colligo_core PROPERTIES UNITY_GROUP message_path)
