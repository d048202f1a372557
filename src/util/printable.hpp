// Makes text from users, files and other processes safe to show on a terminal.
#pragma once

#include <string>
#include <string_view>

namespace colligo {

/// Replaces each control character (C0, DEL and C1) with '?', except for the ASCII ones listed in `kept`.
std::string printable(std::string_view text, std::string_view kept = {});

/// As `printable`, for text that may have several lines.
inline std::string printable_lines(std::string_view text) { return printable(text, "\n\t"); }

}  // namespace colligo
