#pragma once

#include <string>
#include <vector>

namespace colligo::bootstrap {

/// The numeric addresses at which other hosts might reach this one, best first, and at most 16. Which of them works
/// is found by trying. Loopback and link-local addresses are left out, unless `COLLIGO_INTERFACE`, a list of
/// interface names, selects loopback. Throws InvalidArgument if that list selects nothing.
std::vector<std::string> local_addresses();

/// Whether one of this host's interfaces has this numeric address.
bool is_local_address(const std::string& address);

/// The index of the interface that has this numeric address, or 0 if none has.
int interface_of(const std::string& address);

}  // namespace colligo::bootstrap
