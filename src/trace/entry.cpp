#include "trace/entry.hpp"

#include <fmt/core.h>

namespace colligo::trace {

std::string Entry::text() const {
  const auto kind = static_cast<Kind>(what >> 8 & 0xff);
  const std::string data = fmt::format("{}[{}]", name(static_cast<Dtype>(what >> 16 & 0xff)), count);
  const std::string tagged = tag == 0 ? "" : tag == any_tag ? ", any tag" : fmt::format(", tag {}", tag);
  switch (verb()) {
    case Verb::form: return "forming";
    case Verb::refused: return fmt::format("{} (refused)", name(kind));
    case Verb::send: return fmt::format("send {} to {}{}", data, rank(), tagged);
    case Verb::recv:
      return fmt::format("recv {} from {}{}", data, rank() == any_source ? "any" : std::to_string(rank()), tagged);
    case Verb::coalesced:
      return fmt::format("coalesced, {} call{}{}", count, count == 1 ? "" : "s", tag == 0 ? "" : " (refused)");
    case Verb::collective: break;
  }
  std::string text(name(kind));
  if (kind != Kind::barrier) text += fmt::format(" {}", data);
  if (is_reduction(kind)) text += fmt::format(" {}", name(static_cast<Op>(what >> 24 & 0xff)));
  if (is_rooted(kind)) text += fmt::format(" root {}", rank());
  return text;
}

}  // namespace colligo::trace
