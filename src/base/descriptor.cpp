#include "base/descriptor.hpp"

#include <fmt/core.h>

#include <cerrno>
#include <colligo/error.hpp>
#include <system_error>

namespace colligo {

void throw_errno(std::string_view action) {
  const int code = errno;
  throw Error(fmt::format("cannot {}: {}", action, std::generic_category().message(code)));
}

}  // namespace colligo
