// Host files, --hosts, Slurm's node lists and HOST:PORT.
#include <algorithm>
#include <cctype>

#include "bootstrap/hosts.hpp"
#include "fuzz.hpp"

namespace colligo::fuzz {

void check(std::string_view input) {
  bootstrap::split_port(std::string(input));
  // Ranges of many digits are sound, and only slow.
  const std::string_view ranges = input.substr(std::min(input.find('['), input.size()));
  if (std::ranges::count_if(ranges, [](unsigned char letter) { return letter > '0' && letter <= '9'; }) > 6 ||
      ranges.find("000") != std::string::npos) {
    return;
  }

  std::vector<bootstrap::ListedHost> hosts = bootstrap::parse_hosts(input, "list");
  std::string clean;
  for (int entry = 0; bootstrap::ListedHost & host : hosts) {
    require(!host.name.empty() && host.name.front() != '-', "a name cannot be taken for an option");
    require(host.name.find_first_of(" \t\r\n'\"`$\\;&|<>(){}[]*?!#~,=") == std::string::npos, "a name is one word");
    require(host.slots > 0, "each host has a slot");
    clean += host.name + " slots=" + std::to_string(host.slots);
    clean += host.max_slots ? " max_slots=" + std::to_string(*host.max_slots) + '\n' : "\n";
    // A range can make a name of digits alone, which would now be taken for a count.
    if (host.name.find_first_not_of("0123456789.") == std::string::npos) return;
    host.entry = entry++;
  }
  // A lone colon, which only brackets can have let in, would now be taken for the start of a count.
  if (clean.find(':') == std::string::npos)
    require(bootstrap::parse_hosts(clean, "list") == hosts, "a list reads back");
}

}  // namespace colligo::fuzz
