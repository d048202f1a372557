#include "bootstrap/scheduler_env.hpp"

#include <fmt/core.h>

#include <array>
#include <colligo/error.hpp>
#include <cstdio>
#include <memory>

#include "control/endpoint.hpp"
#include "util/settings.hpp"

namespace colligo::bootstrap {
namespace {

/// Whether `name` resolves, and to an address other than loopback.
bool leads_away(const std::string& name) {
  try {
    return !names_loopback(control::Endpoint::resolve(name, 0).front().host());
  } catch (const InvalidArgument&) {
    return false;
  }
}

}  // namespace

std::vector<ListedHost> pbs_hosts() {
  const auto path = settings::read("PBS_NODEFILE");
  return path && access(path->c_str(), R_OK) == 0 ? read_hosts(*path) : std::vector<ListedHost>();
}

std::vector<ListedHost> slurm_hosts(const char* variable) {
  const auto list = settings::read(variable);
  return list ? parse_hosts(*list, variable) : std::vector<ListedHost>();
}

std::vector<std::string> slurm_addresses(const std::string& node) {
  if (node == settings::read("SLURMD_NODENAME")) return {control::loopback};
  std::vector<std::string> addresses{node};
  if (leads_away(node)) return addresses;
  // Asks scontrol for the node's address. That is a last resort, as it costs the Slurm controller one request per rank.
  // `node` is safe in a shell command, because whatever parsed it has checked its characters.
  const std::string command = fmt::format("scontrol show node {} 2>/dev/null", node);
  const std::unique_ptr<FILE, int (*)(FILE*)> answer(popen(command.c_str(), "re"), pclose);
  for (std::array<char, 256> word{}; answer && std::fscanf(answer.get(), "%255s", word.data()) == 1;) {
    if (std::string_view(word.data()).starts_with("NodeAddr=")) addresses.emplace_back(word.data() + 9);
  }
  // Falls back on the address of srun's host, as a container may have no scontrol. A batch script runs srun on the
  // first node.
  if (const auto launch_address = settings::read("SLURM_LAUNCH_NODE_IPADDR"); launch_address && addresses.size() == 1) {
    addresses.push_back(*launch_address);
  }
  return addresses;
}

}  // namespace colligo::bootstrap
