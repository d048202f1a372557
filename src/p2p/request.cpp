#include "p2p/request.hpp"

#include <fmt/core.h>

namespace colligo::p2p {

std::string Transfer::subject(int self) const {
  if (sending()) return fmt::format("send from {} to {} with tag {}", self, peer, tag);
  return fmt::format("{} on {} from {} with {}", operation == Operation::recv ? "recv" : "probe", self,
                     peer == any_source ? "any source" : std::to_string(peer),
                     tag == any_tag ? "any tag" : fmt::format("tag {}", tag));
}

}  // namespace colligo::p2p
