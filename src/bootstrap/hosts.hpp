// Lists of hosts, as schedulers write them and as people type them.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace colligo::bootstrap {

struct ListedHost {
  std::string name;
  int slots = 1;  ///< Summed over its entries; one without a count has one.
  int entry = 0;  ///< How many entries precede its first.

  bool operator==(const ListedHost&) const = default;
};

/// Each host once, in the order of first mention. Entries are parted by commas or lines, and have the forms `a`,
/// `a:4`, `a 4`, `a slots=4` and `a[01-16,20]`. Throws InvalidArgument, naming `source`, if one is wrong or none is
/// there.
std::vector<ListedHost> parse_hosts(std::string_view text, std::string_view source);

std::vector<ListedHost> read_hosts(const std::string& path);

/// Parts "a:5" or "[fd00::1]:5" into the host and what follows its colon, if anything does.
std::pair<std::string, std::optional<std::string>> split_port(std::string text);

/// Whether `name` is this host's, with or without its domain. Asks no name server.
bool names_this_host(std::string_view name);

/// Whether `name` means "this host" on every host.
bool names_loopback(std::string_view name);

}  // namespace colligo::bootstrap
