#include "p2p/request.hpp"

#include <fmt/core.h>

namespace colligo::p2p {

std::string Transfer::subject(int self) const {
  const char* const own = sending() ? "send" : operation == Operation::recv ? "recv" : "probe";
  const char* const function = label.function != nullptr ? label.function : own;
  if (sending()) return fmt::format("{} from {} to {} with tag {}", function, self, peer, tag);
  return fmt::format("{} on {} from {} with {}", function, self,
                     peer == any_source ? "any source" : std::to_string(peer),
                     tag == any_tag ? "any tag" : fmt::format("tag {}", tag));
}

}  // namespace colligo::p2p
