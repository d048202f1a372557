// The part of HIP's runtime API that Colligo uses, under the names of CUDA's counterparts.
#pragma once

#include <cstddef>

#include "plugin.hpp"

#define COLLIGO_HIP_FUNCTIONS(X)                                                          \
  X(init, hipInit, int(unsigned))                                                         \
  X(get_error_string, hipGetErrorString, const char*(int))                                \
  X(take_last_error, hipGetLastError, int())                                              \
  X(get_device_count, hipGetDeviceCount, int(int*))                                       \
  X(get_device, hipDeviceGet, int(int*, int))                                             \
  X(get_bus_id, hipDeviceGetPCIBusId, int(char*, int, int))                               \
  X(get_current, hipGetDevice, int(int*))                                                 \
  X(set_current, hipSetDevice, int(int))                                                  \
  X(get_attributes, hipDrvPointerGetAttributes, int(unsigned, int*, void**, const void*)) \
  X(exchange_capture_mode, hipThreadExchangeStreamCaptureMode, int(int*))                 \
  X(is_capturing, hipStreamIsCapturing, int(void*, int*))                                 \
  X(create_stream, hipStreamCreateWithFlags, int(void**, unsigned))                       \
  X(destroy_stream, hipStreamDestroy, int(void*))                                         \
  X(wait_event, hipStreamWaitEvent, int(void*, void*, unsigned))                          \
  X(create_event, hipEventCreateWithFlags, int(void**, unsigned))                         \
  X(destroy_event, hipEventDestroy, int(void*))                                           \
  X(record_event, hipEventRecord, int(void*, void*))                                      \
  X(query_event, hipEventQuery, int(void*))                                               \
  X(allocate_pinned, hipHostMalloc, int(void**, std::size_t, unsigned))                   \
  X(copy_of_kind, hipMemcpyAsync, int(void*, const void*, std::size_t, int, void*))

namespace colligo::plugin {

inline constexpr int hip_infer_copy_kind = 4;

struct HipFunctions {
  COLLIGO_HIP_FUNCTIONS(COLLIGO_DECLARE)

  HipFunctions() {
    // ROCm 5 numbers the types of memory differently.
    const Library library{"libamdhip64.so.7", "libamdhip64.so.6"};
    COLLIGO_HIP_FUNCTIONS(COLLIGO_BIND)
  }
};

}  // namespace colligo::plugin
