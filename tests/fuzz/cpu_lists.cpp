// The value of --cpu-bind.
#include <algorithm>

#include "fuzz.hpp"
#include "run/cores.hpp"

namespace colligo::fuzz {

void check(std::string_view input) {
  const std::string start = take_byte(input) % 4 == 0 ? "" : "list:";
  const std::vector<cli::Cpus> lists = cli::parse_cpu_lists(start + std::string(input));
  std::string clean = "list";
  for (const cli::Cpus& cpus : lists) {
    const cli::CpuMask mask = cli::mask_of(cpus);
    require(!cpus.empty() && CPU_COUNT_S(sizeof mask, mask.data()) == std::ssize(cpus), "a mask holds a whole list");
    clean += ':' + cli::cpu_text(cpus);
  }
  require(cli::parse_cpu_lists(clean) == lists, "lists read back");
}

}  // namespace colligo::fuzz
