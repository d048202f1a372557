#include "bootstrap/store_address.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <colligo/error.hpp>
#include <sstream>

#include "bootstrap/addresses.hpp"
#include "bootstrap/entries.hpp"
#include "bootstrap/hosts.hpp"
#include "util/digest.hpp"
#include "util/settings.hpp"

namespace colligo::bootstrap {
namespace {

// Ports derived from a job's id lie below the kernel's ephemeral range, and below torch's default port.
constexpr int first_job_port = 20'000;
constexpr int job_port_range = 9'000;
constexpr int ports_per_job = 4;

void check(int port, int lowest, const std::string& token) {
  if (port < lowest || port > 65535) {
    throw InvalidArgument(fmt::format("the store's port must be from {} to 65535, not {}", lowest, port));
  }
  if (token.size() > max_key_bytes) {
    throw InvalidArgument(fmt::format("a token may have {} bytes, not {}", max_key_bytes, token.size()));
  }
}

std::string short_name(const std::string& job) { return fmt::format("{:016x}", Digest().add(job).value()); }

}  // namespace

StoreAddress tcp_store_address(const std::string& address, int port, std::string token, bool serving) {
  check(port, serving ? 0 : 1, token);
  return {control::Endpoint::resolve(address, port), fmt::format("the store at {}:{}", address, port),
          std::move(token)};
}

StoreAddress launchers_tcp_address(const std::string& address, const std::string& token) {
  const auto [host, digits] = split_port(address);
  const auto port = parse_integer<int>(digits.value_or(""));
  if (!port) throw InvalidArgument(fmt::format("{} must be ADDRESS:PORT, not \"{}\"", settings::store, address));
  StoreAddress store_address = tcp_store_address(host, *port, token);
  store_address.name = fmt::format("the store of `colligo run` at {}", address);
  return store_address;
}

control::Endpoint launchers_unix_socket(const std::string& address) {
  return control::Endpoint::abstract("colligo-run-" + short_name(address));
}

StoreAddress launchers_store_address(const std::string& address, const std::string& token) {
  StoreAddress store_address = launchers_tcp_address(address, token);
  // In a user namespace all unmapped users have this id, so a process that has it too cannot tell who listens.
  constexpr uid_t overflow_uid = 65534;
  if (geteuid() == overflow_uid) return store_address;
  const control::Endpoint local = launchers_unix_socket(address);
  if (const Descriptor probe = local.dial(); probe && !control::peer_is_other_user(probe)) {
    store_address.endpoints = {local};
    store_address.tcp_address = address;
  }
  return store_address;
}

StoreAddress local_store_address(const std::string& job, std::string token) {
  return {{control::Endpoint::abstract(fmt::format("colligo-store-{}-{}", geteuid(), short_name(job)))},
          fmt::format("rank 0's store for this job ({})", job),
          std::move(token)};
}

StoreAddress host_store_address(const std::vector<std::string>& names, int port, std::string token) {
  check(port, 1, token);
  std::vector<std::string> hosts = names;
  std::ranges::replace_if(hosts, names_this_host, std::string(control::loopback));
  return {.endpoints = {},
          .name = fmt::format("rank 0's store on {}", names.front()),
          .token = std::move(token),
          .hosts = std::move(hosts),
          .ports = {port}};
}

StoreAddress job_store_address(const std::vector<std::string>& names, const std::string& job, std::string token) {
  StoreAddress store_address = host_store_address(names, first_job_port, std::move(token));
  store_address.name += fmt::format(" for this job ({})", job);
  store_address.job = short_name(job);
  store_address.ports.clear();
  // Hashes each port separately, so that two jobs which collide on one port are unlikely to collide on the next.
  for (Digest digest = Digest().add(job); std::ssize(store_address.ports) < ports_per_job; digest.add(1)) {
    const int port = first_job_port + static_cast<int>(digest.value() % job_port_range);
    if (std::ranges::count(store_address.ports, port) == 0) store_address.ports.push_back(port);
  }
  return store_address;
}

std::string invitation_to(const Descriptor& listener, const std::string& job) {
  const control::Endpoint place = control::Endpoint::bound_to(listener);
  const auto addresses = place.host() == control::loopback ? std::vector<std::string>() : local_addresses();
  return fmt::format("1,{},{},{}", job, place.port(), fmt::join(addresses, ","));
}

StoreAddress invited_store_address(const std::string& invitation, std::string name, std::string token) {
  std::vector<std::string> words;
  std::istringstream text(invitation);
  for (std::string word; std::getline(text, word, ',');) words.push_back(word);
  if (words.size() < 3 || words[0] != "1") {
    throw InvalidArgument(fmt::format("{} belongs to another version of Colligo", name));
  }
  const int port = parse_integer<int>(words[2]).value_or(0);
  check(port, 1, token);
  // Drops addresses that this host has too, such as a container bridge's, since they would connect to this host. If
  // none is left, the server is on this host, so uses loopback.
  std::vector<std::string> addresses(words.begin() + 3, words.end());
  std::erase_if(addresses, is_local_address);
  if (addresses.empty()) addresses = {control::loopback};
  return {{}, std::move(name), std::move(token), words[1], std::move(addresses), {port}};
}

}  // namespace colligo::bootstrap
