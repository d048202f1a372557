# Each layer depends only on those before it.
foreach(layer util trace kernels control bootstrap transport transport/shm transport/tcp fault p2p coll coll/shm
              coll/net coll/hier device comm)
  add_subdirectory(${layer})
endforeach()
