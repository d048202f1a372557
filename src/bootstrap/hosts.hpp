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
  int slots = 1;                   ///< Summed over the host's entries. An entry without a count adds one.
  int entry = 0;                   ///< The index of the host's first entry in the list.
  std::optional<int> max_slots{};  ///< The most ranks that the host may get, if each of its entries gives that.

  bool operator==(const ListedHost&) const = default;
};

/// Parses a host list, and returns each host once, in order of first mention. Entries are separated by commas or
/// newlines, and have the forms `a`, `a:4`, `a 4`, `a,4`, `a slots=4 max_slots=8` and `a[01-16,20]`. Throws
/// InvalidArgument, naming `source`, if an entry is malformed or the list is empty.
std::vector<ListedHost> parse_hosts(std::string_view text, std::string_view source);

std::vector<ListedHost> read_hosts(const std::string& path);

/// Splits "a:5" or "[fd00::1]:5" into the host and the text after its colon, if there is any.
std::pair<std::string, std::optional<std::string>> split_port(std::string text);

/// Whether the names are equal but for case, or one is the other without its domain.
bool same_host_name(std::string_view first, std::string_view second);

/// Whether `name` is this host's, with or without its domain. A name that adds a domain to this host's could be another
/// host's, so it is looked up. If it resolves to no address, the answer is `if_unknown`.
bool resolves_to_this_host(std::string_view name, bool if_unknown);

/// As `resolves_to_this_host`, for a host that need not be able to resolve its own name.
inline bool names_this_host(std::string_view name) { return resolves_to_this_host(name, true); }

/// Whether `name` means "this host" on every host.
bool names_loopback(std::string_view name);

}  // namespace colligo::bootstrap
