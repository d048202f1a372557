#include <nccl.h>

#include "alike.hpp"
#include "vendor/tables.hpp"

namespace colligo::test {

using Table = plugin::NcclFunctions;
COLLIGO_NCCL_FUNCTIONS(CHECK_FUNCTION)

static_assert(same(ncclInProgress, device::vendor_in_progress));

// Later versions add fields at the end, where `padding` stands for the first.
using Config = plugin::NcclConfig;
static_assert(offsetof(ncclConfig_t, magic) == offsetof(Config, magic));
static_assert(offsetof(ncclConfig_t, version) == offsetof(Config, version));
static_assert(offsetof(ncclConfig_t, blocking) == offsetof(Config, blocking));
static_assert(offsetof(ncclConfig_t, netName) == offsetof(Config, net_name));
static_assert(offsetof(ncclConfig_t, splitShare) == offsetof(Config, split_share));
constexpr ncclConfig_t defaults = NCCL_CONFIG_INITIALIZER;
static_assert(defaults.magic == Config().magic && defaults.blocking == Config::unset);

constexpr void check_numbers() { CHECK_VENDOR_NUMBERS(nccl); }

}  // namespace colligo::test
