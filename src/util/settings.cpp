#include "util/settings.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <charconv>
#include <colligo/error.hpp>

namespace colligo::settings {

Duration read_seconds(const char* name, Duration otherwise) {
  const auto text = read(name);
  if (!text) return otherwise;
  double value = 0;
  const char* end = text->data() + text->size();
  if (std::from_chars(text->data(), end, value).ptr != end || !(value > 0)) {
    throw InvalidArgument(fmt::format("{} must be a positive number of seconds, not {:?}", name, *text));
  }
  constexpr double longest = 1e9;
  return std::chrono::duration_cast<Duration>(std::chrono::duration<double>(std::min(value, longest)));
}

bool read_flag(const char* name, bool otherwise) {
  const auto text = read(name);
  if (text && text != "0" && text != "1")
    throw InvalidArgument(fmt::format("{} must be 0 or 1, not {:?}", name, *text));
  return text ? text == "1" : otherwise;
}

}  // namespace colligo::settings
