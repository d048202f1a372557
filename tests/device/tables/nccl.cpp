#include <nccl.h>

#include "alike.hpp"
#include "vendor/tables.hpp"

namespace colligo::test {

using Table = plugin::NcclFunctions;
COLLIGO_NCCL_FUNCTIONS(CHECK_FUNCTION)

static_assert(same(ncclInProgress, device::vendor_in_progress));

constexpr void check_numbers() { CHECK_VENDOR_NUMBERS(nccl); }

}  // namespace colligo::test
