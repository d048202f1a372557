#include <oneapi/ccl.h>

#include "alike.hpp"
#include "vendor/tables.hpp"

namespace colligo::test {

using Table = plugin::CclFunctions;
COLLIGO_CCL_FUNCTIONS(CHECK_FUNCTION)

constexpr void check_numbers() { CHECK_VENDOR_NUMBERS(oneccl); }

}  // namespace colligo::test
