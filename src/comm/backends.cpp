// Finds which backends this process can load, without initialising MPI or UCX.
#include <fmt/format.h>

#include <array>
#include <colligo/device.hpp>
#include <colligo/error.hpp>
#include <optional>

#include "device/plugins.hpp"
#include "transport/plugins.hpp"

namespace colligo {
namespace {

using enum Backend;
constexpr std::array backends{automatic, shm, tcp, ucx, mpi, nccl, rccl, ccl};

std::optional<std::string> why_missing(Backend backend) {
  try {
    if (backend == ucx || backend == mpi) transport::require(backend);
    if (backend == nccl || backend == rccl || backend == ccl) device::vendor(backend);
    return std::nullopt;
  } catch (const InvalidArgument& error) {
    return error.what();
  }
}

}  // namespace

std::vector<Backend> available_backends() {
  std::vector<Backend> available(backends.begin(), backends.end());
  std::erase_if(available, [](Backend backend) { return why_missing(backend).has_value(); });
  return available;
}

Backend backend_named(std::string_view wanted) {
  std::optional<std::string> reason = "it is unknown";
  for (const Backend backend : backends) {
    if (name(backend) == wanted) reason = why_missing(backend);
    if (!reason) return backend;
  }
  std::vector<std::string_view> names;
  for (const Backend backend : available_backends()) names.push_back(name(backend));
  throw InvalidArgument(
      fmt::format("cannot use the backend \"{}\": {}; available: {}", wanted, *reason, fmt::join(names, ", ")));
}

}  // namespace colligo
