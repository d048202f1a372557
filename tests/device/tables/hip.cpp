#include "gpu/hip.hpp"

// NOLINTBEGIN(bugprone-reserved-identifier): the header asks for these names.
#define __HIP_PLATFORM_AMD__
#define __HIP_DISABLE_CPP_FUNCTIONS__  // The overloads, which are templates in the header alone.
// NOLINTEND(bugprone-reserved-identifier)
#include <hip/hip_runtime_api.h>

#include "alike.hpp"
#include "gpu/constants.hpp"

namespace colligo::test {

using Table = plugin::HipFunctions;
COLLIGO_HIP_FUNCTIONS(CHECK_FUNCTION)

using namespace plugin::gpu;
static_assert(same(hipSuccess, 0) && same(hipErrorNotReady, not_ready));
static_assert(same(hipErrorStreamCaptureImplicit, implicit_capture) && same(hipStreamCaptureStatusNone, 0));
static_assert(same(hipStreamCaptureModeRelaxed, relaxed_capture));
static_assert(same(hipStreamNonBlocking, non_blocking_stream) && same(hipEventDisableTiming, untimed_event));
static_assert(same(hipHostMallocPortable, portable_memory) && same(hipMemoryTypeDevice, device_memory));
static_assert(same(HIP_POINTER_ATTRIBUTE_MEMORY_TYPE, attribute_memory_type));
static_assert(same(HIP_POINTER_ATTRIBUTE_IS_MANAGED, attribute_is_managed));
static_assert(same(HIP_POINTER_ATTRIBUTE_DEVICE_ORDINAL, attribute_device));
static_assert(same(hipMemcpyDefault, plugin::hip_infer_copy_kind));

}  // namespace colligo::test
