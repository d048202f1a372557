#include "util/printable.hpp"

#include <algorithm>
#include <bit>

namespace colligo {
namespace {

/// The UTF-8 character at the start of `text`, or its first byte if that begins none.
std::string_view first_character(std::string_view text) {
  const auto length = static_cast<std::size_t>(std::countl_one(static_cast<unsigned char>(text.front())));
  const auto continues = [](char byte) { return (byte & 0xc0) == 0x80; };
  const bool whole =
      length >= 2 && length <= 4 && length <= text.size() && std::ranges::all_of(text.substr(1, length - 1), continues);
  return text.substr(0, whole ? length : 1);
}

bool is_control(std::string_view character) {
  const auto last = static_cast<unsigned char>(character.back());
  // Terminals obey C1 controls both in UTF-8, where they follow 0xc2, and as single bytes.
  return (character.size() == 1 || character.front() == '\xc2') && (last < ' ' || (last >= 0x7f && last < 0xa0));
}

}  // namespace

std::string printable(std::string_view text, std::string_view kept) {
  std::string shown;
  while (!text.empty()) {
    const std::string_view character = first_character(text);
    shown += is_control(character) && kept.find(character) == std::string_view::npos ? "?" : character;
    text.remove_prefix(character.size());
  }
  return shown;
}

}  // namespace colligo
