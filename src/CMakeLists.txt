# Each room depends only on those before it.
foreach(room base journal kernels rendezvous health net host device context group)
  add_subdirectory(${room})
endforeach()
