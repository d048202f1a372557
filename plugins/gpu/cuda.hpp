// The part of CUDA's driver API that Colligo uses. It needs the driver alone, and no toolkit.
#pragma once

#include <cstddef>

#include "plugin.hpp"

#define COLLIGO_CUDA_FUNCTIONS(X)                                                                            \
  X(init, cuInit, int(unsigned))                                                                             \
  X(get_error_string, cuGetErrorString, int(int, const char**))                                              \
  X(get_device_count, cuDeviceGetCount, int(int*))                                                           \
  X(get_device, cuDeviceGet, int(int*, int))                                                                 \
  X(get_bus_id, cuDeviceGetPCIBusId, int(char*, int, int))                                                   \
  X(retain_context, cuDevicePrimaryCtxRetain, int(void**, int))                                              \
  X(push_context, cuCtxPushCurrent_v2, int(void*))                                                           \
  X(pop_context, cuCtxPopCurrent_v2, int(void**))                                                            \
  X(get_attributes, cuPointerGetAttributes, int(unsigned, int*, void**, const void*))                        \
  X(exchange_capture_mode, cuThreadExchangeStreamCaptureMode, int(int*))                                     \
  X(is_capturing, cuStreamIsCapturing, int(void*, int*))                                                     \
  X(create_stream, cuStreamCreate, int(void**, unsigned))                                                    \
  X(destroy_stream, cuStreamDestroy_v2, int(void*))                                                          \
  X(wait_event, cuStreamWaitEvent, int(void*, void*, unsigned))                                              \
  X(create_event, cuEventCreate, int(void**, unsigned))                                                      \
  X(destroy_event, cuEventDestroy_v2, int(void*))                                                            \
  X(record_event, cuEventRecord, int(void*, void*))                                                          \
  X(query_event, cuEventQuery, int(void*))                                                                   \
  X(allocate_pinned, cuMemHostAlloc, int(void**, std::size_t, unsigned))                                     \
  X(allocate_on_device, cuMemAlloc_v2, int(void**, std::size_t))                                             \
  X(free_on_device, cuMemFree_v2, int(void*))                                                                \
  X(load_module, cuModuleLoadData, int(void**, const void*))                                                 \
  X(get_function, cuModuleGetFunction, int(void**, void*, const char*))                                      \
  X(launch_kernel, cuLaunchKernel,                                                                           \
    int(void*, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, void*, void**, void**)) \
  X(copy, cuMemcpyAsync, int(void*, const void*, std::size_t, void*))

namespace colligo::plugin {

struct CudaFunctions {
  COLLIGO_CUDA_FUNCTIONS(COLLIGO_DECLARE)

  CudaFunctions() {
    const Library library{"libcuda.so.1"};
    COLLIGO_CUDA_FUNCTIONS(COLLIGO_BIND)
  }
};

}  // namespace colligo::plugin
