#include "gpu/cuda.hpp"

#include <cuda.h>

#include "alike.hpp"
#include "gpu/constants.hpp"

namespace colligo::test {

using Table = plugin::CudaFunctions;
COLLIGO_CUDA_FUNCTIONS(CHECK_FUNCTION)

// The header renames a function whose meaning has changed, and the table must use the new name.
#define SPELLING(text) #text
#define CHECK_NAME(member, symbol, ...) static_assert(std::string_view(SPELLING(symbol)) == #symbol, #symbol);
COLLIGO_CUDA_FUNCTIONS(CHECK_NAME)

using namespace plugin::gpu;
static_assert(same(CUDA_SUCCESS, 0) && same(CUDA_ERROR_NOT_READY, not_ready));
static_assert(same(CUDA_ERROR_STREAM_CAPTURE_IMPLICIT, implicit_capture) && same(CU_STREAM_CAPTURE_STATUS_NONE, 0));
static_assert(same(CU_STREAM_CAPTURE_MODE_RELAXED, relaxed_capture));
static_assert(same(CU_STREAM_NON_BLOCKING, non_blocking_stream) && same(CU_EVENT_DISABLE_TIMING, untimed_event));
static_assert(same(CU_MEMHOSTALLOC_PORTABLE, portable_memory) && same(CU_MEMORYTYPE_DEVICE, device_memory));
static_assert(same(CU_POINTER_ATTRIBUTE_MEMORY_TYPE, attribute_memory_type));
static_assert(same(CU_POINTER_ATTRIBUTE_IS_MANAGED, attribute_is_managed));
static_assert(same(CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, attribute_device));

}  // namespace colligo::test
