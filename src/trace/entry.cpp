#include "trace/entry.hpp"

#include <fmt/core.h>

namespace colligo::trace {

std::string Entry::text() const {
  const auto kind = static_cast<Kind>(what >> 8 & 0xff);
  const auto dtype = static_cast<Dtype>(what >> 16 & 0xff);
  const bool labelled = function != nullptr;
  const auto word = [&](std::string_view own) { return labelled ? function : own; };
  const std::string data = labelled && type != nullptr
                               ? fmt::format("{}[{}]", type->name, count * size_of(dtype) / type->size)
                               : fmt::format("{}[{}]", name(dtype), count);
  const std::string tagged = tag == 0 ? "" : tag == any_tag ? ", any tag" : fmt::format(", tag {}", tag);
  switch (verb()) {
    case Verb::form: return "forming";
    case Verb::refused: return fmt::format("{} (refused)", word(name(kind)));
    case Verb::send: return fmt::format("{} {} to {}{}", word("send"), data, rank(), tagged);
    case Verb::recv:
      return fmt::format("{} {} from {}{}", word("recv"), data, rank() == any_source ? "any" : std::to_string(rank()),
                         tagged);
    case Verb::coalesced:
      return fmt::format("coalesced, {} call{}{}", count, count == 1 ? "" : "s", tag == 0 ? "" : " (refused)");
    case Verb::collective: break;
  }
  std::string text(word(name(kind)));
  if (labelled && type == nullptr) return text;
  if (kind != Kind::barrier) text += fmt::format(" {}", data);
  if (labelled && op_name != nullptr) {
    text += fmt::format(" {}", op_name);
  } else if (is_reduction(kind)) {
    text += fmt::format(" {}", name(static_cast<Op>(what >> 24 & 0xff)));
  }
  if (is_rooted(kind)) text += fmt::format(" root {}", rank());
  return text;
}

}  // namespace colligo::trace
