#include <nccl.h>

#include "alike.hpp"
#include "vendor/tables.hpp"

namespace colligo::test {

using Table = plugin::NcclFunctions;
COLLIGO_NCCL_FUNCTIONS(CHECK_FUNCTION)

constexpr void check_numbers() { CHECK_VENDOR_NUMBERS(nccl); }

}  // namespace colligo::test
